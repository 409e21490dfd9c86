{#
What the forms of the matrix-product core share: where a workgroup's tile lies, and how operands come
and results go. A form fills in `declarations` and `product`. A template that extends a form, by
`tile.core`, says in `operands` where they come from:

  locate(batch, m) -> vec4<i32>   whatever fetch_a needs to know about a row of A
  fetch_a(batch, row, k) -> QuadA starts loading A[m, k..k+4], which is zero past K or if not inside
  finish(batch, m, n, value)      stores C[m, n..n+4]

K is taken four at a time (a "quad"), and so is N (a "vector"). B is [K, N], read by load4_b. With
tile.b_rows it is a weight of [N, K] for each batch, perhaps quantised, which weight_rows.wgsl reads.
#}
const TILE_ROWS = {{ tile.height }};
const TILE_VECTORS = {{ tile.width }};

// Four elements of a row of A, as they are stored.
struct QuadA {
  held: Held_a,
  inside: bool,
}

fn floats_of(quad: QuadA) -> vec4<f32> {
  return select(vec4(0.0), widen_a(quad.held), quad.inside);
}

{% block operands %}{% endblock %}

// Rows and columns past the edge repeat the last one, and are never stored.
fn row_of(batch: i32, m: i32) -> vec4<i32> {
  return locate(batch, {{ "min(m, M - 1)" if M % tile.height else "m" }});
}

{% if tile.b_rows %}
{% include "weight_rows.wgsl" %}

fn weight_row(batch: i32, n: i32) -> i32 {
  return batch * N + min(n, N - 1);
}
{% else %}
fn column_of(vector: i32) -> i32 {
  return 4 * {{ "min(vector, VECTORS - 1)" if VECTORS % tile.width else "vector" }};
}
{% endif %}

fn emit(batch: i32, m: i32, vector: i32, value: vec4<f32>) {
  if ({{ "m < M" if M % tile.height else "true" }} && {{ "vector < VECTORS" if VECTORS % tile.width else "true" }}) {
    finish(batch, m, 4 * vector, value);
  }
}

{% if works_in_half is defined %}
// Four results the slow way, for what does not fit f16.
fn in_f32(batch: i32, m: i32, vector: i32) -> vec4<f32> {
  let row = row_of(batch, m);
  var sum = vec4(0.0);
  for (var quad = 0; quad < QUADS; quad++) {
    let a = floats_of(fetch_a(batch, row, 4 * quad));
{% for i in range(4) %}
{% if tile.b_rows %}
    sum[{{ i }}] += dot(a, unpack_quad(fetch_quad(weight_row(batch, 4 * vector + {{ i }}), quad), quad));
{% else %}
    if (4 * quad + {{ i }} < K) { sum += a[{{ i }}] * load4_b(batch, 4 * quad + {{ i }}, column_of(vector)); }
{% endif %}
{% endfor %}
  }
  return sum;
}

{% endif %}
{% block declarations %}{% endblock %}

{% set tiles_across = (VECTORS + tile.width - 1) // tile.width %}
{% set tiles_down = (M + tile.height - 1) // tile.height %}
fn kernel(group: i32, lane: i32) {
{% block rows_of_group scoped %}
  let batch = i32(u32(group) / {{ tiles_across * tiles_down }}u);
  let first_row = i32(u32(group) / {{ tiles_across }}u % {{ tiles_down }}u) * TILE_ROWS;
{% endblock %}
  let first_vector = i32(u32(group) % {{ tiles_across }}u) * TILE_VECTORS;
{% block product %}{% endblock %}
}
