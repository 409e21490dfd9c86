{#
The matrix-product core in packed f16. gemm_frame.wgsl explains the terms that its forms share.

It is a staged tile of gemm.wgsl that adds up the terms of a step in f16, and then adds those parts to
sums in f32. B is staged times about the square root of K, so that all the products that underflow
cost no more than storing the result in float16 does. A result that is not finite, because a part
overflowed or for any other reason, is worked out again in f32.
#}
{% extends "gemm_frame.wgsl" %}
{% import "packed.wgsl" as packed %}
{% import "slots.wgsl" as slots %}
{% set works_in_half = true %}
{% set rows, vectors = range(tile.rows), range(tile.vectors) %}
{% set steps = (QUADS + tile.quads - 1) // tile.quads %}
{% set ragged = QUADS % tile.quads %}
{% set a_count, b_count = tile.height // 4 * tile.quads, tile.width * tile.quads %}
{% set team = tile.down * tile.across %}

{% block declarations %}
const STEP_QUADS = {{ tile.quads }};
const B_START = {{ 2 * tile.quads * tile.a_pitch }}u;
const LIFT = {{ problem.lift }}.0;

{{ packed.declarations() }}
var<workgroup> scratch: array<Half4, {{ 2 * tile.scratch }}>;

fn half_a(quad: QuadA, within_k: bool) -> Half4 {
  var held = narrowed(widen_a(quad.held));
  if (is_half_a) { held = Half4(quad.held); }
  return select(Half4(), held, quad.inside & within_k);
}

{% if problem.is_quantized %}
fn half_b(held: Quad, quad: i32) -> Half4 {
  return Half4(levels_of(held, quad)) * (f16(held.scale) * LIFT);
}
{% else %}
fn half_b(held: Held_b, quad: i32) -> Half4 {
  return Half4(held) * LIFT;
}
{% endif %}
{% endblock %}

{# A slot is four rows, or columns, of one quad. Past K the operands repeat, and A is kept as zeros. #}
{% macro fetch_step(step, declare="") %}
{% set quad = "min(%s * STEP_QUADS + i32(%s), QUADS - 1)" if ragged else "(%s * STEP_QUADS + i32(%s))" %}
{% call(n, slot, guard) slots.wrapping(a_count, THREADS) %}
{% for j in range(4) %}
    {{ declare }}next_a{{ n }}_{{ j }} = fetch_a(batch, row{{ n }}_{{ j }}, 4 * {{ quad % (step, "quad_a%d" % n) }});
{% endfor %}
{% endcall %}
{% call(n, slot, guard) slots.wrapping(b_count, THREADS) %}
{% for j in range(4) %}
{% if tile.b_rows %}
    {{ declare }}next_b{{ n }}_{{ j }} = fetch_quad(weight_row(batch, 4 * (first_vector + i32(vector_b{{ n }})) + {{ j }}), {{ quad % (step, "quad_b%d" % n) }});
{% else %}
    {{ declare }}next_b{{ n }}_{{ j }} = fetch4_b(batch, {{ ("min(%s, K - 1)" if K % 4 else "%s") % ("4 * %s + %d" % (quad % (step, "quad_b%d" % n), j)) }}, column_of(first_vector + i32(vector_b{{ n }})));
{% endif %}
{% endfor %}
{% endcall %}
{% endmacro %}

{% block product %}
  // Neighbouring lanes pair up, as in gemm.wgsl.
  let x = u32(lane) / 2u % {{ tile.across }}u;
  let y = u32(lane) % {{ team }}u / {{ 2 * tile.across }}u * 2u + u32(lane) % 2u;
  let slice = u32(lane) / {{ team }}u;
  let a_at = slice * {{ tile.depth * tile.a_pitch }}u + 2u * y;
  let b_at = B_START + slice * {{ tile.depth * tile.b_pitch }}u + 2u * x;
{% for r in rows %}{% for v in vectors %}
  var sum{{ r }}_{{ v }} = vec4(0.0);
{% endfor %}{% endfor %}
{% call(n, slot, guard) slots.wrapping(a_count, THREADS) %}
  let quad_a{{ n }} = {{ slot }} % {{ tile.quads }}u;
  let vector_a{{ n }} = {{ slot }} / {{ tile.quads }}u;
{% for j in range(4) %}
  let row{{ n }}_{{ j }} = row_of(batch, first_row + 4 * i32(vector_a{{ n }}) + {{ j }});
{% endfor %}
{% endcall %}
{% call(n, slot, guard) slots.wrapping(b_count, THREADS) %}
  let quad_b{{ n }} = {{ slot }} {{ "%% %du" % tile.quads if tile.b_rows else "/ %du" % tile.width }};
  let vector_b{{ n }} = {{ slot }} {{ "/ %du" % tile.quads if tile.b_rows else "%% %du" % tile.width }};
{% endcall %}
{{ fetch_step(0, "var ") }}
  for (var step = 0; step < {{ steps }}; step++) {
{% call(n, slot, guard) slots.wrapping(a_count, THREADS) %}
    {{ guard }}{
{% call(j) packed.keep("scratch", "0u", tile.a_pitch, tile.quads, "quad_a%d" % n, "vector_a%d" % n, true) %}
      half_a(next_a{{ n }}_{{ j }}, {{ "step * STEP_QUADS + i32(quad_a%d) < QUADS" % n if ragged else "true" }})
{% endcall %}
    }
{% endcall %}
{% call(n, slot, guard) slots.wrapping(b_count, THREADS) %}
    {{ guard }}{
{% call(j) packed.keep("scratch", "B_START", tile.b_pitch, tile.quads, "quad_b%d" % n, "vector_b%d" % n, tile.b_rows) %}
      half_b(next_b{{ n }}_{{ j }}, step * STEP_QUADS + i32(quad_b{{ n }}))
{% endcall %}
    }
{% endcall %}
    let following = min(step + 1, {{ steps - 1 }});
{{ fetch_step("following") }}
    workgroupBarrier();
{{ packed.parts(4, tile.vectors) }}
{{ packed.multiply(4, tile.vectors, tile.depth, tile.quads, ("scratch", "a_at", tile.a_pitch, 0), ("scratch", "b_at", tile.b_pitch, tile.across)) }}
{% for r in rows %}{% for v in vectors %}
    sum{{ r }}_{{ v }} += vec4<f32>({{ packed.sums(r, v) }});
{% endfor %}{% endfor %}
    workgroupBarrier();
  }

{% if tile.slices == 1 %}
  var failed = 0u;
{% for r in rows %}{% for v in vectors %}
  if (are_finite(sum{{ r }}_{{ v }})) {
    emit(batch, first_row + 4 * i32(y) + {{ r }}, first_vector + i32(x) + {{ v * tile.across }}, sum{{ r }}_{{ v }} * (1.0 / LIFT));
  } else {
    failed |= {{ 2 ** (r * tile.vectors + v) }}u;
  }
{% endfor %}{% endfor %}
  for (; failed != 0u; failed &= failed - 1u) {
    let m = first_row + i32(4u * y + firstTrailingBit(failed) / {{ tile.vectors }}u);
    let vector = first_vector + i32(x + firstTrailingBit(failed) % {{ tile.vectors }}u * {{ tile.across }}u);
    emit(batch, m, vector, in_f32(batch, m, vector));
  }
{% else %}
{% set count = tile.height * tile.width %}
  // Add up the slices.
{% for r in rows %}{% for v in vectors %}
  scratch[slice * {{ count }}u + y * {{ 4 * tile.width }}u + x + {{ r * tile.width + v * tile.across }}u] = narrowed(sum{{ r }}_{{ v }} * (1.0 / LIFT));
{% endfor %}{% endfor %}
  workgroupBarrier();
  for (var next = u32(lane); next < {{ count }}u; next += u32(THREADS)) {
    let item = min(next, {{ count - 1 }}u);  // Its range is then plain to see.
    let m = first_row + i32(item / {{ tile.width }}u);
    let vector = first_vector + i32(item % {{ tile.width }}u);
    var total = vec4<f32>(scratch[item]){% for s in range(1, tile.slices) %} + vec4<f32>(scratch[item + {{ s * count }}u]){% endfor %};
    if (!are_finite(total)) { total = in_f32(batch, m, vector); }
    emit(batch, m, vector, total);
  }
{% endif %}
{% endblock %}
