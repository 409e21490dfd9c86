{#
Flash attention with both products on matrix units. A subgroup keeps its queries and their sums in
fragments. A fragment's elements cannot be read, so each chunk's scores pass through workgroup
memory, where MEMBERS invocations turn a query's into weights.

Scaling a row of sums takes the same detour. So the origin of the softmax does not follow each new
peak, but moves only when a weight would otherwise outgrow f16.
#}
{% import "fragments.wgsl" as fragments %}
{% import "slots.wgsl" as slots %}
{% set unit = tile.fragment %}
{% set cached = WINDOW is defined %}
{% set rows, depth, columns = range(tile.rows), range(tile.depth), range(tile.columns) %}
{% set key_pitch, value_pitch, weight_pitch, score_pitch = tile.pitches %}
{% set key_quads, value_quads = tile.depth * unit.k // 4, tile.columns * unit.n // 4 %}
{% set own = range(tile.chunk // 4 // tile.members) %}
{% set pieces = columns | batch(tile.chunk // unit.n) | list %}
const ROWS = {{ tile.queries }};
const TEAMS = ROWS / 4;
const MEMBERS = {{ tile.members }};
const CHUNK = {{ tile.chunk }};
const KEY_PITCH = {{ key_pitch }}u;
const VALUE_PITCH = {{ value_pitch }}u;
const WEIGHT_PITCH = {{ weight_pitch }}u;
const SCORE_PITCH = {{ score_pitch }}u;
const VALUE_START = u32(CHUNK) * KEY_PITCH;
const WEIGHT_START = VALUE_START + u32(CHUNK) * VALUE_PITCH;
const SCORE_START = WEIGHT_START + u32(ROWS) * WEIGHT_PITCH;
const HEADROOM = 10.0;  // exp(10) is 22026.
const SHRINKS = {{ "false" if unit.operand == "f32" else "!is_half_query" if cached else "!is_half_q" }};

{{ fragments.declarations(unit) }}
var<workgroup> scratch: array<Bits, {{ tile.elements }}u + WIDE>;
var<workgroup> shares: array<f32, THREADS>;
var<workgroup> peaks: array<f32, ROWS>;
// A query that is computed as it is loaded may not fit f16, and is divided by two to this power.
var<workgroup> shifts: array<atomic<u32>, ROWS>;
// Where the last chunk in which an origin had to move is noted, as one more than its start.
const MOVES_AT = {{ tile.elements }}u;

{% include "attention_finish.wgsl" %}

{% if cached %}
{% include "cached_attention_tiled.wgsl" %}
{% else %}
{% include "attention_common.wgsl" %}

fn kernel(group: i32, lane: i32) {
  let tiles = (QUERIES + ROWS - 1) / ROWS;
  // Under a causal mask the last queries have the most work, so they start first.
  let first = (tiles - 1 - group % tiles) * ROWS;
  let split = group / tiles % SPLITS;
  let end = {{ "min(KEYS, first + ROWS)" if causal else "min(KEYS, (split + 1) * SPAN)" if SPAN else "KEYS" }};
  attend(group / (tiles * SPLITS * HEADS), group / (tiles * SPLITS) % HEADS, split, first, QUERIES, split * SPAN, end, lane);
}
{% endif %}

fn keep_sums(place: u32, four: vec4<f32>) {
  let bits = bitcast<vec4<u32>>(four);
{% if unit.operand == "f16" %}
  scratch[place] = bits.xy;
  scratch[place + 1u] = bits.zw;
{% else %}
  scratch[place] = bits;
{% endif %}
}

{% macro fetch(name, start, declare="") %}
{% set sharing, quads, vectors = ("KEY_SHARING", key_quads, KEY_VECTORS) if name == "k" else ("VALUE_SHARING", value_quads, VALUE_VECTORS) %}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, quads, THREADS) %}
    {{ declare }}next_{{ name }}{{ n }} = fetch4_{{ name }}(batch, head / {{ sharing }}, min({{ start }} + i32{{ key }}, end - 1), 4 * i32(min({{ d }}, {{ vectors - 1 }}u)));
{% endcall %}
{% endmacro %}

{% macro keep_keys() %}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, key_quads, THREADS) %}
    {{ guard }}{ scratch[{{ key }} * KEY_PITCH + {{ d }}] = {{ fragments.bits("next_k%d" % n, "%s < %du" % (d, KEY_VECTORS) if key_quads != KEY_VECTORS else "") }}; }
{% endcall %}
{% endmacro %}

{% macro sums_place(r, c) %}scores_at + {{ r * unit.m * score_pitch }}u + {{ c * unit.n // 4 }}u * WIDE{% endmacro %}

{# As many columns of sums as a chunk has scores take their place. #}
{% macro store_sums(piece) %}
    if (multiplies) {
{% for r in rows %}{% for c in piece %}
      subgroupMatrixStore<row_major>(&scratch, {{ sums_place(r, c - piece[0]) }}, sum{{ r }}_{{ c }}, SCORE_PITCH);
{% endfor %}{% endfor %}
    }
    workgroupBarrier();
{% endmacro %}

fn attend({{ "" if cached else "batch: i32, " }}head: i32, split: i32, first: i32, past_last: i32, begin: i32, end: i32, any_lane: i32) {
{% if cached %}
  let batch = 0;
{% endif %}
  let lane = i32(min(u32(any_lane), {{ THREADS - 1 }}u));
  let row = u32(lane) % u32(ROWS);
  let own_quad = u32(lane) / u32(ROWS) * {{ own | length }}u;
  let query = first + i32(row);
  // A driver that makes narrower subgroups makes more, and the surplus ones only load and store.
  let multiplies = subgroup_index < {{ tile.subgroups }}u;
  let top_row = subgroup_index % {{ tile.subgroups }}u * {{ tile.rows * unit.m }}u;
  let scores_at = SCORE_START + top_row * SCORE_PITCH;
  let own_scores = SCORE_START + row * SCORE_PITCH + own_quad * WIDE;
{% if cached %}
  look_from(query, past_last);
{% endif %}

{% call(n, line, d, guard) slots.in_lines(tile.queries, key_quads, THREADS) %}
  var q{{ n }} = select(vec4(0.0), load4_q(batch, head, min(first + i32{{ line }}, past_last - 1), 4 * i32(min({{ d }}, {{ KEY_VECTORS - 1 }}u))), {{ d }} < {{ KEY_VECTORS }}u);
{% endcall %}
{{ fetch("k", "begin", "var ") }}
{{ fetch("v", "begin", "var ") }}
  var growth = 1.0;
  if (SHRINKS) {
{% call(n, line, d, guard) slots.in_lines(tile.queries, key_quads, THREADS) %}
    {{ guard }}{ if (overflowed(excess_over_half4(q{{ n }}))) { atomicMax(&shifts[{{ line }}], shift_to_fit_half(q{{ n }})); } }
{% endcall %}
    workgroupBarrier();
{% call(n, line, d, guard) slots.in_lines(tile.queries, key_quads, THREADS) %}
    {{ guard }}{ q{{ n }} *= from_bits((127u - atomicLoad(&shifts[{{ line }}])) << 23u); }
{% endcall %}
    growth = from_bits((127u + atomicLoad(&shifts[row])) << 23u);
  }
{% call(n, line, d, guard) slots.in_lines(tile.queries, key_quads, THREADS) %}
  {{ guard }}{ scratch[{{ line }} * KEY_PITCH + {{ d }}] = {{ fragments.bits("q%d" % n) }}; }
{% endcall %}
  workgroupBarrier();
{% for r in rows %}
{% for d in depth %}
  let query{{ r }}_{{ d }} = subgroupMatrixLoad<Left, row_major>(&scratch, (top_row + {{ r * unit.m }}u) * KEY_PITCH + {{ d * unit.k // 4 }}u, KEY_PITCH);
{% endfor %}
{% for c in columns %}
  var sum{{ r }}_{{ c }} = Sums();
{% endfor %}
{% endfor %}
  if (SHRINKS) { atomicStore(&shifts[row], 0u); }
  if (lane == 0) { scratch[MOVES_AT] = Bits(); }
  workgroupBarrier();
{{ keep_keys() }}
{{ fetch("k", "begin + CHUNK") }}
  workgroupBarrier();

  var peak = -infinity();
  var total = 0.0;
  for (var start = begin; start < end; start += CHUNK) {
    if (multiplies) {
{% for c in range(tile.chunk // unit.n) %}
{% for r in rows %}
      var product{{ r }}_{{ c }} = Sums();
{% endfor %}
{% for d in depth %}
      let key{{ c }}_{{ d }} = subgroupMatrixLoad<Right, col_major>(&scratch, {{ c * unit.n * key_pitch + d * unit.k // 4 }}u, KEY_PITCH);
{% for r in rows %}
      product{{ r }}_{{ c }} = subgroupMatrixMultiplyAccumulate(query{{ r }}_{{ d }}, key{{ c }}_{{ d }}, product{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
{% for c in range(tile.chunk // unit.n) %}{% for r in rows %}
      subgroupMatrixStore<row_major>(&scratch, {{ sums_place(r, c) }}, product{{ r }}_{{ c }}, SCORE_PITCH);
{% endfor %}{% endfor %}
    }
    workgroupBarrier();

    // This chunk's values, and the next one's keys.
{{ keep_keys() }}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, value_quads, THREADS) %}
    {{ guard }}{ scratch[VALUE_START + {{ key }} * VALUE_PITCH + {{ d }}] = {{ fragments.bits("next_v%d" % n) }}; }
{% endcall %}
{{ fetch("k", "start + 2 * CHUNK") }}
{{ fetch("v", "start + CHUNK") }}
    let own_key = start + 4 * i32(own_quad);
{% for n in own %}
    var score{{ n }} = sums_at(own_scores + {{ n }}u * WIDE) * growth;
{% for i in range(4) %}
{% set key = "own_key + %d" % (4 * n + i) %}
    score{{ n }}[{{ i }}] = masked(score{{ n }}[{{ i }}], {{ "biases(batch, head, query, %s).x" % key if cached else "bias(batch, head, query, min(%s, end - 1))" % key }});
{% endfor %}
{% endfor %}
    if (start + CHUNK > end) {
{% for n in own %}
      score{{ n }} = select(vec4(-infinity()), score{{ n }}, vec4(0, 1, 2, 3) < vec4(end - own_key - {{ 4 * n }}));
{% endfor %}
    }
    var tops = score0;
{% for n in own if n %}
    tops = max(tops, score{{ n }});
{% endfor %}
    let top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    shares[lane] = top;
    if (top - peak > HEADROOM) { scratch[MOVES_AT] = Bits(u32(start + 1)); }

    if (workgroupUniformLoad(&scratch[MOVES_AT]).x == u32(start + 1)) {
      var highest = peak;
      for (var member = 0; member < MEMBERS; member++) {
        highest = max(highest, shares[row + u32(member * ROWS)]);
      }
      let fade = exp(peak - origin_of(highest));
      peak = highest;
      total *= fade;
      if (start > begin) {
{% for piece in pieces %}
{{ store_sums(piece) }}
        for (var n = 0u; n < {{ own | length }}u; n++) {
          keep_sums(own_scores + n * WIDE, sums_at(own_scores + n * WIDE) * fade);
        }
        workgroupBarrier();
{% for r in rows %}{% for c in piece %}
        sum{{ r }}_{{ c }} = subgroupMatrixLoad<Sums, row_major>(&scratch, {{ sums_place(r, c - piece[0]) }}, SCORE_PITCH);
{% endfor %}{% endfor %}
        workgroupBarrier();
{% endfor %}
      }
    }
    let origin = origin_of(peak);
    var added = vec4(0.0);
{% for n in own %}
    let weight{{ n }} = exp(score{{ n }} - origin);
    added += weight{{ n }};
    scratch[WEIGHT_START + row * WEIGHT_PITCH + own_quad + {{ n }}u] = {{ fragments.bits("weight%d" % n) }};
{% endfor %}
    total += (added.x + added.y) + (added.z + added.w);
    workgroupBarrier();

    if (multiplies) {
{% for d in range(tile.chunk // unit.k) %}
{% for r in rows %}
      let weights{{ r }}_{{ d }} = subgroupMatrixLoad<Left, row_major>(&scratch, WEIGHT_START + (top_row + {{ r * unit.m }}u) * WEIGHT_PITCH + {{ d * unit.k // 4 }}u, WEIGHT_PITCH);
{% endfor %}
{% for c in columns %}
      let value{{ c }}_{{ d }} = subgroupMatrixLoad<Right, row_major>(&scratch, VALUE_START + {{ d * unit.k * value_pitch + c * unit.n // 4 }}u, VALUE_PITCH);
{% for r in rows %}
      sum{{ r }}_{{ c }} = subgroupMatrixMultiplyAccumulate(weights{{ r }}_{{ d }}, value{{ c }}_{{ d }}, sum{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
    }
  }

  shares[lane] = total;
  if (lane < ROWS) { peaks[lane] = peak; }
{% for piece in pieces %}
{% set vectors = piece | length * unit.n // 4 %}
{{ store_sums(piece) }}
  for (var item = u32(lane); item < {{ tile.queries * vectors }}u; item += u32(THREADS)) {
    let line = item / {{ vectors }}u;
    let column = {{ piece[0] * unit.n // 4 }} + i32(item % {{ vectors }}u);
    if (first + i32(line) < past_last && column < VALUE_VECTORS) {
      let sum = sums_at(SCORE_START + line * SCORE_PITCH + item % {{ vectors }}u * WIDE);
      let whole = shares[line]{% for n in range(1, tile.members) %} + shares[line + {{ n * tile.queries }}u]{% endfor %};
      finish(batch, first + i32(line), head, split, column, sum, peaks[line], whole);
    }
  }
{% if not loop.last %}
  workgroupBarrier();
{% endif %}
{% endfor %}
}
