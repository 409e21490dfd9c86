{#
The matrix-product core in f32. gemm_frame.wgsl explains the terms that its forms share.

Each invocation keeps tile.rows x tile.vectors vec4 sums in registers. SLICES invocations share each
sum and split K between them, which is what fills a GPU when the result is small. A staged tile
passes its operands through workgroup memory, fetching the next step's while it multiplies this
one's; a direct tile leaves reuse to the cache. A B in rows is staged as A is, and turned round in
registers.
#}
{% extends "gemm_frame.wgsl" %}
{% set rows, vectors = range(tile.rows), range(tile.vectors) %}
{% set team = tile.across * tile.down %}
{% set step_quads = tile.slices * tile.depth %}
{% set steps = (QUADS + step_quads - 1) // step_quads %}
{% set a_count, b_count = tile.height * step_quads, 4 * step_quads * tile.width %}
{% set a_loads = range((a_count + THREADS - 1) // THREADS) %}
{% set b_loads = range((b_count + THREADS - 1) // THREADS) %}

{% block declarations %}
const ACROSS = {{ tile.across }};
const DOWN = {{ tile.down }};
const SLICES = {{ tile.slices }};
{% if tile.scratch %}
var<workgroup> scratch: array<vec4<f32>, {{ tile.scratch }}>;
{% endif %}
{% if tile.staged %}
const STEP_QUADS = {{ step_quads }};
const A_PITCH = {{ tile.pitch }};  // Odd, so that neighbouring rows fall in different banks.
const B_START = TILE_ROWS * A_PITCH;
{% endif %}

{% if tile.b_rows %}
// Staged rows run over the vectors and then their four lanes, which keeps readers in different banks.
fn staged_column(first_vector: i32, slot: u32) -> i32 {
  let row = slot / u32(STEP_QUADS);
  return 4 * (first_vector + i32(row % u32(TILE_VECTORS))) + i32(row / u32(TILE_VECTORS));
}
{% elif not tile.staged %}
fn fetch_b(batch: i32, k: i32, n: i32) -> vec4<f32> {
{% if K % 4 %}
  return select(vec4(0.0), load4_b(batch, min(k, K - 1), n), k < K);
{% else %}
  return load4_b(batch, k, n);
{% endif %}
}
{% endif %}
{% endblock %}

{% macro multiply(tag) %}
{% for k in range(4) %}{% for r in rows %}{% for v in vectors %}
    sum{{ r }}_{{ v }} = fma(a{{ tag }}_{{ r }}.{{ "xyzw"[k] * 4 }}, b{{ tag }}_{{ k }}_{{ v }}, sum{{ r }}_{{ v }});
{% endfor %}{% endfor %}{% endfor %}
{% endmacro %}

{% macro read_direct(tag, quad) %}
{% for r in rows %}
    let a{{ tag }}_{{ r }} = floats_of(fetch_a(batch, row{{ r }}, 4 * ({{ quad }})));
{% endfor %}
{% for k in range(4) %}{% for v in vectors %}
    let b{{ tag }}_{{ k }}_{{ v }} = fetch_b(batch, 4 * ({{ quad }}) + {{ k }}, column{{ v }});
{% endfor %}{% endfor %}
{% endmacro %}

{# Operands are held as they are stored, for a whole step. Past K they repeat, and are kept as zeros. #}
{% macro fetch_step(step, a_loads, b_loads, declare="") %}
{% set quad = "min(%s, QUADS - 1)" if QUADS % step_quads else "(%s)" %}
{% for i in a_loads %}
    {{ declare }}next_a{{ i }} = fetch_a(batch, row{{ i }}, 4 * {{ quad % ("%s * STEP_QUADS + quad_a%d" % (step, i)) }});
{% endfor %}
{% for i in b_loads %}
{% if tile.b_rows %}
    {{ declare }}next_b{{ i }} = fetch_quad(column{{ i }}, {{ quad % ("%s * STEP_QUADS + quad_b%d" % (step, i)) }});
{% else %}
    {{ declare }}next_b{{ i }} = fetch4_b(batch, {{ ("min(%s, K - 1)" if K % (4 * step_quads) else "%s") % ("%s * 4 * STEP_QUADS + k_b%d" % (step, i)) }}, column{{ i }});
{% endif %}
{% endfor %}
{% endmacro %}

{% macro keep_step(a_loads, b_loads) %}
{% set within = "select(vec4(0.0), %s, step * STEP_QUADS + %s < QUADS)" if QUADS % step_quads else "%s%.0s" %}
{% for i in a_loads %}
    {{ "if (lane < %d) " % (a_count - i * THREADS) if (i + 1) * THREADS > a_count }}{ scratch[i32(slot_a{{ i }} / STEP_QUADS_U) * A_PITCH + quad_a{{ i }}] = {{ within % ("floats_of(next_a%d)" % i, "quad_a%d" % i) }}; }
{% endfor %}
{% for i in b_loads %}
{% set guard = "if (lane < %d) " % (b_count - i * THREADS) if (i + 1) * THREADS > b_count else "" %}
{% if tile.b_rows %}
    {{ guard }}{ scratch[B_START + i32(slot_b{{ i }} / STEP_QUADS_U) * A_PITCH + quad_b{{ i }}] = {{ within % ("unpack_quad(next_b%d, step * STEP_QUADS + quad_b%d)" % (i, i), "quad_b%d" % i) }}; }
{% else %}
    {{ guard }}{ scratch[B_START + i32(slot_b{{ i }})] = {{ ("select(vec4(0.0), widen_b(next_b%d), step * 4 * STEP_QUADS + k_b%d < K)" % (i, i)) if K % (4 * step_quads) else "widen_b(next_b%d)" % i }}; }
{% endif %}
{% endfor %}
{% endmacro %}

{% block product %}
{# Workgroup memory serves a vec4 sooner when neighbouring lanes want the same one, so they pair up. #}
{% set pair = 2 if tile.staged and tile.down % 2 == 0 else 1 %}
  let x = i32(u32(lane) / {{ pair }}u % {{ tile.across }}u);
  let y = i32(u32(lane) % {{ team }}u / {{ pair * tile.across }}u * {{ pair }}u + u32(lane) % {{ pair }}u);
  let slice = {{ "i32(u32(lane) / %du)" % team if tile.slices > 1 else 0 }};
{% for r in rows %}{% for v in vectors %}
  var sum{{ r }}_{{ v }} = vec4(0.0);
{% endfor %}{% endfor %}

{% if tile.staged %}
  const STEP_QUADS_U = u32(STEP_QUADS);
  const TILE_VECTORS_U = u32(TILE_VECTORS);
{% for i in a_loads %}
  let slot_a{{ i }} = u32({{ "min(lane + %d, %d)" % (i * THREADS, a_count - 1) if (i + 1) * THREADS > a_count else "lane + %d" % (i * THREADS) }});
  let quad_a{{ i }} = i32(slot_a{{ i }} % STEP_QUADS_U);
  let row{{ i }} = row_of(batch, first_row + i32(slot_a{{ i }} / STEP_QUADS_U));
{% endfor %}
{% for i in b_loads %}
  let slot_b{{ i }} = u32({{ "min(lane + %d, %d)" % (i * THREADS, b_count - 1) if (i + 1) * THREADS > b_count else "lane + %d" % (i * THREADS) }});
  let {{ "quad_b%d = i32(slot_b%d %% STEP_QUADS_U)" % (i, i) if tile.b_rows else "k_b%d = i32(slot_b%d / TILE_VECTORS_U)" % (i, i) }};
  let column{{ i }} = {{ "weight_row(batch, staged_column(first_vector, slot_b%d))" % i if tile.b_rows else "column_of(first_vector + i32(slot_b%d %% TILE_VECTORS_U))" % i }};
{% endfor %}
{{ fetch_step(0, a_loads, b_loads, "var ") }}
  for (var step = 0; step < {{ steps }}; step++) {
{{ keep_step(a_loads, b_loads) }}
{% if steps != 1 %}
    let following = min(step + 1, {{ steps - 1 }});
{{ fetch_step("following", a_loads, b_loads) }}
{% endif %}
    workgroupBarrier();
{% for d in range(tile.depth) %}
{% for r in rows %}
    let a{{ d }}_{{ r }} = scratch[(y + {{ r }} * DOWN) * A_PITCH + slice + {{ d }} * SLICES];
{% endfor %}
{% for v in vectors if tile.b_rows %}{% for c in range(4) %}
    let w{{ d }}_{{ c }}_{{ v }} = scratch[B_START + ({{ c }} * TILE_VECTORS + x + {{ v }} * ACROSS) * A_PITCH + slice + {{ d }} * SLICES];
{% endfor %}{% endfor %}
{% for k in range(4) %}{% for v in vectors %}
{% if tile.b_rows %}
    let b{{ d }}_{{ k }}_{{ v }} = vec4({% for c in range(4) %}w{{ d }}_{{ c }}_{{ v }}.{{ "xyzw"[k] }}{{ ", " if not loop.last }}{% endfor %});
{% else %}
    let b{{ d }}_{{ k }}_{{ v }} = scratch[B_START + (4 * (slice + {{ d }} * SLICES) + {{ k }}) * TILE_VECTORS + x + {{ v }} * ACROSS];
{% endif %}
{% endfor %}{% endfor %}
{{ multiply(d) }}
{% endfor %}
    workgroupBarrier();
  }
{% else %}
{% for r in rows %}
  let row{{ r }} = row_of(batch, first_row + y + {{ r }} * DOWN);
{% endfor %}
{% for v in vectors %}
  let column{{ v }} = column_of(first_vector + x + {{ v }} * ACROSS);
{% endfor %}
{% set whole_steps = QUADS // step_quads %}
{% if whole_steps %}
  for (var step = 0; step < {{ whole_steps }}; step++) {
    let quad = step * {{ step_quads }} + slice;
{% for d in range(tile.depth) %}
{{ read_direct(d, "quad + %d * SLICES" % d) }}
{% endfor %}
{% for d in range(tile.depth) %}
{{ multiply(d) }}
{% endfor %}
  }
{% endif %}
{% if QUADS % step_quads %}
  for (var quad = {{ whole_steps * step_quads }} + slice; quad < QUADS; quad += SLICES) {
{{ read_direct(0, "quad") }}
{{- multiply(0) }}
  }
{% endif %}
{% endif %}

{% if tile.slices == 1 %}
{% for r in rows %}{% for v in vectors %}
  emit(batch, first_row + y + {{ r }} * DOWN, first_vector + x + {{ v }} * ACROSS, sum{{ r }}_{{ v }});
{% endfor %}{% endfor %}
{% else %}
  // Add up the slices, for as many rows at a time as workgroup memory holds.
{% for batch_of_rows in rows | batch(tile.rows_at_once) %}
{% set count = batch_of_rows | length * tile.vectors * team %}
{% if not loop.first %}
  workgroupBarrier();
{% endif %}
{% for r in batch_of_rows %}{% for v in vectors %}
  scratch[slice * {{ count }} + (y + {{ r - batch_of_rows[0] }} * DOWN) * TILE_VECTORS + x + {{ v }} * ACROSS] = sum{{ r }}_{{ v }};
{% endfor %}{% endfor %}
  workgroupBarrier();
  for (var next = lane; next < {{ count }}; next += THREADS) {
    let item = i32(min(u32(next), {{ count - 1 }}u));  // Its range is then plain to see.
    var total = scratch[item];
    for (var other = 1; other < SLICES; other++) {
      total += scratch[other * {{ count }} + item];
    }
    let m = first_row + {{ batch_of_rows[0] }} * DOWN + i32(u32(item) / {{ tile.width }}u);
    emit(batch, m, first_vector + i32(u32(item) % {{ tile.width }}u), total);
  }
{% endfor %}
{% endif %}
{% endblock %}
