{#
The matrix-product core on matrix units. gemm_frame.wgsl explains the terms that its forms share.

A step stages its operands in workgroup memory, and fetches the next step's while the subgroups
multiply fragments of them. A fragment's elements cannot be read, so the sums leave through the same
memory, a row of fragments at a time.

An operand that arrives as f32 is rounded. If one is too large for f16, the workgroup discards its
sums and works out its tile in f32.
#}
{% extends "gemm_frame.wgsl" %}
{% import "fragments.wgsl" as fragments %}
{% set works_in_half = true %}
{% set unit = tile.fragment %}
{% set rows, columns = range(tile.rows), range(tile.columns) %}
{% set steps = (QUADS + tile.quads - 1) // tile.quads %}
{% set ragged = QUADS % tile.quads %}
{% set a_count, b_count = tile.height * tile.quads, 4 * tile.width * tile.quads %}
{# An invocation unpacks neighbouring quads, which share their word and their scale. #}
{% set run = 2 if problem.is_quantized else 1 %}
{% set a_loads = range((a_count + THREADS - 1) // THREADS) %}
{% set b_loads = range((b_count + run * THREADS - 1) // (run * THREADS) * run) %}
{% set b_across = tile.quads if tile.b_rows else tile.width %}
{% set exact = "true" if unit.operand == "f32" else "false" if problem.is_quantized else "is_half_a && is_half_b" %}

{% block declarations %}
const STEP_QUADS = {{ tile.quads }};
const A_PITCH = {{ tile.a_pitch }}u;
const B_PITCH = {{ tile.b_pitch }}u;
const B_START = {{ tile.height }}u * A_PITCH;
const SUM_PITCH = {{ tile.width + 2 }}u * WIDE;
const SLICE_PITCH = {{ tile.down * unit.m }}u * SUM_PITCH;
const ROUNDS = !({{ exact }});

{{ fragments.declarations(unit) }}
var<workgroup> scratch: array<Bits, {{ tile.scratch }}u * WIDE>;
const TOO_LARGE = {{ tile.scratch - 1 }}u * WIDE;
{% endblock %}

{# Past K the operands repeat, and are kept as zeros. #}
{% macro fetch_step(step, declare="") %}
{% set quad = "min(%s * STEP_QUADS + %s, QUADS - 1)" if ragged else "(%s * STEP_QUADS + %s)" %}
{% for i in a_loads %}
    {{ declare }}next_a{{ i }} = fetch_a(batch, row{{ i }}, 4 * {{ quad % (step, "quad_a%d" % i) }});
{% endfor %}
{% for i in b_loads %}
{% if tile.b_rows %}
    {{ declare }}next_b{{ i }} = fetch_quad(column{{ i }}, {{ quad % (step, "within_b%d" % i) }});
{% else %}
    {{ declare }}next_b{{ i }} = fetch4_b(batch, {{ ("min(%s, K - 1)" if K % (4 * tile.quads) else "%s") % ("%s * 4 * STEP_QUADS + line_b%d" % (step, i)) }}, column{{ i }});
{% endif %}
{% endfor %}
{% endmacro %}

{% block product %}
  // A driver that makes narrower subgroups makes more, and the surplus ones only load and store.
  let multiplies = subgroup_index < {{ tile.subgroups }}u;
  let x = subgroup_index % {{ tile.across }}u;
  let y = subgroup_index / {{ tile.across }}u % {{ tile.down }}u;
  let slice = subgroup_index / {{ tile.across * tile.down }}u % {{ tile.slices }}u;
  let left_at = y * {{ tile.rows * unit.m }}u * A_PITCH + slice * {{ tile.step // 4 }}u;
{% set column_step, k_step = (unit.n * tile.b_pitch, unit.k // 4) if tile.b_rows else (unit.n // 4, unit.k * tile.b_pitch) %}
  let right_at = B_START + x * {{ tile.columns * column_step }}u + slice * {{ tile.step // unit.k * k_step }}u;
{% for r in rows %}{% for c in columns %}
  var sum{{ r }}_{{ c }} = Sums();
{% endfor %}{% endfor %}

  // Where the loads do not come out even, the last invocations repeat an earlier one's.
{% for i in a_loads %}
  let slot_a{{ i }} = (u32(lane) + {{ i * THREADS }}u){{ " %% %du" % a_count if (i + 1) * THREADS > a_count }};
  let quad_a{{ i }} = i32(slot_a{{ i }} % {{ tile.quads }}u);
  let row{{ i }} = row_of(batch, first_row + i32(slot_a{{ i }} / {{ tile.quads }}u));
{% endfor %}
{% for i in b_loads %}
  let slot_b{{ i }} = ((u32(lane) + {{ i // run * THREADS }}u) * {{ run }}u + {{ i % run }}u){{ " %% %du" % b_count if (i // run + 1) * run * THREADS > b_count }};
  let line_b{{ i }} = i32(slot_b{{ i }} / {{ b_across }}u);
  let within_b{{ i }} = i32(slot_b{{ i }} % {{ b_across }}u);
  let column{{ i }} = {{ "weight_row(batch, 4 * first_vector + line_b%d)" % i if tile.b_rows else "column_of(first_vector + within_b%d)" % i }};
{% endfor %}
  var excess = 0xffffffffu;
{{ fetch_step(0, "var ") }}
  for (var step = 0; step < {{ steps }}; step++) {
{% for i in a_loads %}
    if (ROUNDS && !is_half_a) { excess = min(excess, excess_over_half4(widen_a(next_a{{ i }}.held))); }
    {{ "if (lane < %d) " % (a_count - i * THREADS) if (i + 1) * THREADS > a_count }}{ scratch[slot_a{{ i }} / {{ tile.quads }}u * A_PITCH + u32(quad_a{{ i }})] = {{ fragments.bits("next_a%d.held" % i, "next_a%d.inside" % i + (" && step * STEP_QUADS + quad_a%d < QUADS" % i if ragged else "")) }}; }
{% endfor %}
{% for i in b_loads %}
{% set quad = "step * STEP_QUADS + within_b%d" % i %}
{% if tile.b_rows %}
{% set inside = "%s < QUADS" % quad if ragged else "" %}
{% else %}
{% set inside = "step * 4 * STEP_QUADS + line_b%d < K" % i if K % (4 * tile.quads) else "" %}
{% endif %}
{% if problem.is_quantized %}
    if (ROUNDS) { excess = min(excess, excess_over_half(next_b{{ i }}.scale * {{ 2 ** (bits - 1) }}.0)); }
{% else %}
    if (ROUNDS && !is_half_b) { excess = min(excess, excess_over_half4(widen_b(next_b{{ i }}))); }
{% endif %}
    {{ "if (lane < %d) " % (b_count // run - i // run * THREADS) if (i // run + 1) * run * THREADS > b_count }}{ scratch[B_START + u32(line_b{{ i }}) * B_PITCH + u32(within_b{{ i }})] = {{ fragments.bits("unpack_quad(next_b%d, %s)" % (i, quad) if problem.is_quantized else "next_b%d" % i, inside) }}; }
{% endfor %}
{% if steps != 1 %}
    let following = min(step + 1, {{ steps - 1 }});
{{ fetch_step("following") }}
{% endif %}
    workgroupBarrier();
    if (multiplies) {
{% for d in range(tile.step // unit.k) %}
{% for c in columns %}
      let right{{ d }}_{{ c }} = subgroupMatrixLoad<Right, {{ "col" if tile.b_rows else "row" }}_major>(&scratch, right_at + {{ c * column_step + d * k_step }}u, B_PITCH);
{% endfor %}
{% for r in rows %}
      let left{{ d }}_{{ r }} = subgroupMatrixLoad<Left, row_major>(&scratch, left_at + {{ r * unit.m * tile.a_pitch + d * unit.k // 4 }}u, A_PITCH);
{% for c in columns %}
      sum{{ r }}_{{ c }} = subgroupMatrixMultiplyAccumulate(left{{ d }}_{{ r }}, right{{ d }}_{{ c }}, sum{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
    }
    workgroupBarrier();
  }
  if (ROUNDS && overflowed(excess)) { scratch[TOO_LARGE] = Bits(1u); }

  let sums_to = slice * SLICE_PITCH + y * {{ unit.m }}u * SUM_PITCH + x * {{ tile.columns * unit.n // 4 }}u * WIDE;
  var discarded = false;
  for (var r = 0u; r < {{ tile.rows }}u; r++) {
{% for r in rows %}
    if (multiplies && r == {{ r }}u) {
{% for c in columns %}
      subgroupMatrixStore<row_major>(&scratch, sums_to + {{ c * unit.n // 4 }}u * WIDE, sum{{ r }}_{{ c }}, SUM_PITCH);
{% endfor %}
    }
{% endfor %}
    workgroupBarrier();
    discarded = ROUNDS && scratch[TOO_LARGE].x != 0u;
{% set count = tile.down * unit.m * tile.width %}
    for (var turn = 0u; turn < {{ (count + THREADS - 1) // THREADS }}u; turn++) {
      let item = u32(lane) + turn * {{ THREADS }}u;
      if (item < {{ count }}u && !discarded) {
        let line = item / {{ tile.width }}u;
        let place = line * SUM_PITCH + item % {{ tile.width }}u * WIDE;
        let total = sums_at(place){% for s in range(1, tile.slices) %} + sums_at(place + {{ s }}u * SLICE_PITCH){% endfor %};
        let m = (line / {{ unit.m }}u * {{ tile.rows }}u + r) * {{ unit.m }}u + line % {{ unit.m }}u;
        emit(batch, first_row + i32(m), first_vector + i32(item % {{ tile.width }}u), total);
      }
    }
    workgroupBarrier();
  }
  if (discarded) {
    for (var item = lane; item < TILE_ROWS * TILE_VECTORS; item += THREADS) {
      let m = first_row + item / TILE_VECTORS;
      let vector = first_vector + item % TILE_VECTORS;
      emit(batch, m, vector, in_f32(batch, m, vector));
    }
  }
{% endblock %}
