{#
Attention as two matrix products around an online softmax. A team of invocations has four queries,
which are the four lanes of each vector of scores, peaks and totals. For the first product each
member has tile.keys of a chunk's keys. The team then swaps weights through workgroup memory, and for
the second each member has some columns of the values.

A staged tile holds a whole chunk's keys and values in workgroup memory, and fetches the next
meanwhile. The others take the keys a few features at a time, and read the values where they lie,
a few keys ahead. They have the long problems, so there an invocation skips a product whose every
term the mask hides. A tile with a slab stages the values too, a slab at a time, and fetches each
piece of the keys and values while it multiplies the one before.

Over a KV cache, `attend` takes the queries of one sequence through some of its keys.
#}
{% import "slots.wgsl" as slots %}
{% set cached = WINDOW is defined %}
{% set past_last = "past_last" if cached else "QUERIES" %}
{% set begin = "begin" if cached else "split * SPAN" %}
{% set keys = range(tile.keys) %}
{% set columns = range((VALUE_VECTORS + tile.members - 1) // tile.members) %}
{% set lanes = ["x", "y", "z", "w"] %}
{% set skips = mask and not tile.staged %}
{% set ragged = cached or KEYS % tile.chunk or SPAN % tile.chunk %}
const TEAMS = {{ tile.teams }};
const MEMBERS = {{ tile.members }};
const CHUNK = {{ tile.chunk }};
// Odd, so that neighbouring keys fall in different banks.
const KEY_PITCH = {{ DEPTH + 1 - DEPTH % 2 }};
const WEIGHT_PITCH = {{ tile.teams + 1 - tile.teams % 2 }};

var<workgroup> queries: array<vec4<f32>, 4 * KEY_VECTORS * TEAMS>;
var<workgroup> stage: array<vec4<f32>, STAGE>;
var<workgroup> shares: array<vec4<f32>, THREADS>;
{% if tile.staged %}
var<workgroup> values: array<vec4<f32>, CHUNK * VALUE_VECTORS>;
{% endif %}

{% if tile.slab %}
var<workgroup> weights: array<vec4<f32>, CHUNK * WEIGHT_PITCH>;
{% endif %}
{% set weights = "weights" if tile.slab else "stage" %}

{% include "attention_finish.wgsl" %}

{% if cached %}
{% include "cached_attention_tiled.wgsl" %}
{% else %}
{% include "attention_common.wgsl" %}

fn biases(batch: i32, head: i32, query: i32, key: i32) -> vec4<f32> {
  return vec4({% for r in range(4) %}bias(batch, head, query + {{ r }}, key){{ ", " if not loop.last }}{% endfor %});
}
{% endif %}

// So low that adding a score would change nothing. NaN is not.
fn are_hidden(added: vec4<f32>) -> bool {
  return all(bitcast<vec4<u32>>(added) - 0xfe000000u <= vec4(0x01800000u));
}

{% macro fetch_chunk(start, declare="") %}
{% for name, sharing, width in (("k", "KEY_SHARING", KEY_VECTORS), ("v", "VALUE_SHARING", VALUE_VECTORS)) %}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, width, THREADS) %}
    {{ declare }}next_{{ name }}{{ n }} = fetch4_{{ name }}(batch, head / {{ sharing }}, min({{ start }} + i32{{ key }}, end - 1), 4 * i32{{ d }});
{% endcall %}
{% endfor %}
{% endmacro %}

{% macro fetch_part(start, base, declare="") %}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, DEPTH, THREADS) %}
      {{ declare }}next{{ n }} = fetch4_k(batch, head / KEY_SHARING, min({{ start }} + i32{{ key }}, end - 1), 4 * min({{ base }} + i32{{ d }}, KEY_VECTORS - 1));
{% endcall %}
{% endmacro %}

{% macro fetch_slab(start, declare="") %}
{% call(n, key, d, guard) slots.in_lines(tile.slab, VALUE_VECTORS, THREADS) %}
      {{ declare }}next_v{{ n }} = fetch4_v(batch, head / VALUE_SHARING, min({{ start }} + i32{{ key }}, end - 1), 4 * i32{{ d }});
{% endcall %}
{% endmacro %}

{% macro add_products(base, turns, together) %}
      if (is_needed) {
        for (var turn = 0; turn < {{ turns }}; turn++) {
          let d = {{ together }} * turn;
{% for more in range(together) %}
{% for n in keys %}
          let k{{ more }}_{{ n }} = stage[(member + {{ n }} * MEMBERS) * KEY_PITCH + d + {{ more }}];
{% endfor %}
{% for l in lanes %}
          let q{{ more }}{{ l }} = queries[(4 * ({{ base }} + d + {{ more }}) + {{ loop.index0 }}) * TEAMS + team];
{% for n in keys %}
          score{{ n }} = fma(q{{ more }}{{ l }}, k{{ more }}_{{ n }}.{{ l * 4 }}, score{{ n }});
{% endfor %}
{% endfor %}
{% endfor %}
        }
      }
{% endmacro %}

{% if cached %}
fn attend(head: i32, split: i32, first: i32, past_last: i32, begin: i32, end: i32, lane: i32) {
  let batch = 0;
{% else %}
fn kernel(group: i32, lane: i32) {
  let tiles = (QUERIES + 4 * TEAMS - 1) / (4 * TEAMS);
  // Under a causal mask the last queries have the most work, so they start first.
  let first = (tiles - 1 - group % tiles) * 4 * TEAMS;
  let split = group / tiles % SPLITS;
  let head = group / (tiles * SPLITS) % HEADS;
  let batch = group / (tiles * SPLITS * HEADS);
{% endif %}
  // Neighbouring lanes pair up, as in gemm.wgsl.
  let team = i32(u32(lane) / u32(2 * MEMBERS) * 2u + u32(lane) % 2u);
  let member = i32(u32(lane) / 2u % u32(MEMBERS));
  let query = first + 4 * team;

  for (var d = member; d < KEY_VECTORS; d += MEMBERS) {
{% for r in range(4) %}
    let q{{ r }} = load4_q(batch, head, min(query + {{ r }}, {{ past_last }} - 1), 4 * d);
{% endfor %}
{% for l in lanes %}
    queries[(4 * d + {{ loop.index0 }}) * TEAMS + team] = vec4(q0.{{ l }}, q1.{{ l }}, q2.{{ l }}, q3.{{ l }});
{% endfor %}
  }

  var peak = vec4(-infinity());
  var total = vec4(0.0);
{% for c in columns %}
  let column{{ c }} = min(member + {{ c }} * MEMBERS, VALUE_VECTORS - 1);
{% for l in lanes %}
  var sum{{ c }}{{ l }} = vec4(0.0);
{% endfor %}
{% endfor %}
{% if cached %}
  look_from(query, past_last);
{% else %}
  let end = {{ "min(KEYS, first + 4 * TEAMS)" if causal else "min(KEYS, (split + 1) * SPAN)" if SPAN else "KEYS" }};
{% endif %}
{% if tile.staged %}
{{ fetch_chunk(begin, "var ") }}
{% endif %}
{% if tile.slab %}
{{ fetch_part(begin, 0, "var ") }}
{{ fetch_slab(begin, "var ") }}
{% endif %}
  for (var start = {{ begin }}; start < end; start += CHUNK) {
    let count = {{ "min(CHUNK, end - start)" if ragged or causal else "CHUNK" }};
{% for n in keys %}
    var score{{ n }} = vec4(0.0);
    let added{{ n }} = biases(batch, head, query, start + min(member + {{ n }} * MEMBERS, count - 1));
{% endfor %}
    let is_needed = {% if skips %}!({% for n in keys %}are_hidden(added{{ n }}){{ " && " if not loop.last }}{% endfor %}){% else %}true{% endif %};
{% if tile.staged %}
    workgroupBarrier();
{% call(n, key, d, guard) slots.in_lines(tile.chunk, KEY_VECTORS, THREADS) %}
    {{ guard }}{ stage[i32{{ key }} * KEY_PITCH + i32{{ d }}] = widen_k(next_k{{ n }}); }
{% endcall %}
{% call(n, key, d, guard) slots.in_lines(tile.chunk, VALUE_VECTORS, THREADS) %}
    {{ guard }}{ values[lane + {{ n * THREADS }}] = widen_v(next_v{{ n }}); }
{% endcall %}
    workgroupBarrier();
    if (start + CHUNK < end) {
{{ fetch_chunk("start + CHUNK") }}
    }
{{ add_products(0, "KEY_VECTORS", 1) }}
{% else %}
    for (var part = 0; part < (KEY_VECTORS + DEPTH - 1) / DEPTH; part++) {
      let base = part * DEPTH;
      let depth = {{ "min(DEPTH, KEY_VECTORS - base)" if KEY_VECTORS % DEPTH else "DEPTH" }};
{% if not tile.slab %}
      // Loads start before the barrier, so that they wait while slower invocations finish.
{{ fetch_part("start", "base", "let ") }}
{% endif %}
      workgroupBarrier();
{% call(n, key, d, guard) slots.in_lines(tile.chunk, DEPTH, THREADS) %}
      {{ guard }}{ stage[i32{{ key }} * KEY_PITCH + i32{{ d }}] = widen_k(next{{ n }}); }
{% endcall %}
{% if tile.slab %}
      let is_last = base + DEPTH >= KEY_VECTORS;
{{ fetch_part("start + select(0, CHUNK, is_last)", "select(base + DEPTH, 0, is_last)") }}
{% endif %}
      workgroupBarrier();
{{ add_products("base", "depth", 1) if KEY_VECTORS % DEPTH or DEPTH % 4 else add_products("base", "DEPTH / 4", 4) }}
    }
{% endif %}

    var top = vec4(-infinity());
{% for n in keys %}
    score{{ n }} = vec4({% for l in lanes %}masked(score{{ n }}.{{ l }}, added{{ n }}.{{ l }}){{ ", " if not loop.last }}{% endfor %});
    score{{ n }} = select(vec4(-infinity()), score{{ n }}, member + {{ n }} * MEMBERS < count);
    top = max(top, score{{ n }});
{% endfor %}
    shares[team * MEMBERS + member] = top;
    workgroupBarrier();
    for (var other = 0; other < MEMBERS; other++) {
      top = max(top, shares[team * MEMBERS + (other ^ (team & 1))]);
    }
    let highest = max(peak, top);
    let origin = vec4({% for l in lanes %}origin_of(highest.{{ l }}){{ ", " if not loop.last }}{% endfor %});
    let fade = exp(peak - origin);
    peak = highest;
    total *= fade;
{% for n in keys %}
    let weight{{ n }} = exp(score{{ n }} - origin);
    total += weight{{ n }};
    {{ weights }}[(member + {{ n }} * MEMBERS) * WEIGHT_PITCH + team] = weight{{ n }};
{% endfor %}
{% for c in columns %}{% for l in lanes %}
    sum{{ c }}{{ l }} *= fade.{{ l }};
{% endfor %}{% endfor %}
{% if tile.slab %}
    for (var slab = 0; slab < CHUNK; slab += {{ tile.slab }}) {
      if (slab > 0) { workgroupBarrier(); }
{% call(n, key, d, guard) slots.in_lines(tile.slab, VALUE_VECTORS, THREADS) %}
      {{ guard }}{ stage[lane + {{ n * THREADS }}] = widen_v(next_v{{ n }}); }
{% endcall %}
{{ fetch_slab("start + slab + %d" % tile.slab) }}
      workgroupBarrier();
      for (var key = 0; key < {{ tile.slab }}; key += 8) {
{% for n in range(8) %}
        let weights{{ n }} = weights[(slab + key + {{ n }}) * WEIGHT_PITCH + team];
{% for c in columns %}
        let v{{ n }}_{{ c }} = stage[(key + {{ n }}) * VALUE_VECTORS + column{{ c }}];
{% for l in lanes %}
        sum{{ c }}{{ l }} = fma(weights{{ n }}.{{ l * 4 }}, v{{ n }}_{{ c }}, sum{{ c }}{{ l }});
{% endfor %}{% endfor %}
{% endfor %}
      }
    }
{% else %}
{% set at_once = 8 // columns | length %}
{% for n in range(at_once) if not tile.staged %}{% for c in columns %}
    var next_v{{ n }}_{{ c }} = fetch4_v(batch, head / VALUE_SHARING, start + min({{ n }}, count - 1), 4 * column{{ c }});
{% endfor %}{% endfor %}
    workgroupBarrier();

{% macro add_values(number) %}
{% for n in range(number) %}{% for c in columns %}
{% if tile.staged %}
      let v{{ n }}_{{ c }} = values[(key + {{ n }}) * VALUE_VECTORS + column{{ c }}];
{% elif number > 1 %}
      let v{{ n }}_{{ c }} = widen_v(next_v{{ n }}_{{ c }});
      next_v{{ n }}_{{ c }} = fetch4_v(batch, head / VALUE_SHARING, start + min(key + {{ number }}, taken - {{ number }}) + {{ n }}, 4 * column{{ c }});
{% else %}
      let v{{ n }}_{{ c }} = load4_v(batch, head / VALUE_SHARING, start + key + {{ n }}, 4 * column{{ c }});
{% endif %}
{% endfor %}{% endfor %}
{% for n in range(number) %}
      let weights{{ n }} = stage[(key + {{ n }}) * WEIGHT_PITCH + team];
{% for c in columns %}{% for l in lanes %}
      sum{{ c }}{{ l }} = fma(weights{{ n }}.{{ l * 4 }}, v{{ n }}_{{ c }}, sum{{ c }}{{ l }});
{% endfor %}{% endfor %}
{% endfor %}
{%- endmacro %}
    let taken = {{ "select(count, 0, all(bitcast<vec4<u32>>(exp(top - origin)) == vec4(0u)))" if skips else "count" }};
    let turns = i32(u32(taken) / {{ at_once }}u);
    for (var turn = 0; turn < {{ tile.chunk // at_once }}; turn++) {
      if (turn == turns) { break; }
      let key = {{ at_once }} * turn;
{{ add_values(at_once) }}
    }
    for (var key = {{ at_once }} * turns; key < taken; key++) {
{{ add_values(1) }}
    }
{% endif %}
  }

  shares[team * MEMBERS + member] = total;
  workgroupBarrier();
  total = vec4(0.0);
  for (var other = 0; other < MEMBERS; other++) {
    total += shares[team * MEMBERS + (other ^ (team & 1))];
  }
{% for c in columns %}{% for l in lanes %}
  if (query + {{ loop.index0 }} < {{ past_last }} && member + {{ c }} * MEMBERS < VALUE_VECTORS) {
    finish(batch, query + {{ loop.index0 }}, head, split, member + {{ c }} * MEMBERS, sum{{ c }}{{ l }}, peak.{{ l }}, total.{{ l }});
  }
{% endfor %}{% endfor %}
}
