{#
Attention as two matrix products around an online softmax. A team of invocations has tile.quads
fours of queries, each the lanes of a vector of scores, peaks and totals. For the first product each
member has tile.keys of a chunk's keys. The team then swaps weights through workgroup memory, and for
the second each member has some columns of the values, which it reads where they lie.

An invocation skips a product whose every term the masks hide.
#}
{% set keys, quads = range(tile.keys), range(tile.quads) %}
{% set columns = range((VALUE_VECTORS + tile.members - 1) // tile.members) %}
{% set lanes = ["x", "y", "z", "w"] %}
{% set ragged = KEYS % tile.chunk or SPAN % tile.chunk %}
const TEAMS = {{ tile.teams }};
const ROWS = {{ tile.rows }};
const QUADS = ROWS / 4;
const MEMBERS = {{ tile.members }};
const CHUNK = {{ tile.chunk }};
// Odd, so that neighbouring keys fall in different banks.
const KEY_PITCH = {{ DEPTH + 1 - DEPTH % 2 }};
const WEIGHT_PITCH = QUADS | 1;

var<workgroup> queries: array<vec4<f32>, KEY_VECTORS * ROWS>;
var<workgroup> stage: array<vec4<f32>, STAGE>;
var<workgroup> shares: array<vec4<f32>, MEMBERS * WEIGHT_PITCH>;

{% include "attention_common.wgsl" %}

{% include "attention_finish.wgsl" %}

fn biases(batch: i32, head: i32, query: i32, key: i32) -> vec4<f32> {
  return vec4({% for r in range(4) %}bias(batch, head, query + {{ r }}, key){{ ", " if not loop.last }}{% endfor %});
}

// So low that adding a score would change nothing. NaN is not.
fn are_hidden(added: vec4<f32>) -> bool {
  return all(bitcast<vec4<u32>>(added) - 0xfe000000u <= vec4(0x01800000u));
}

fn kernel(group: i32, lane: i32) {
  let tiles = (QUERIES + ROWS - 1) / ROWS;
  // Under a causal mask the last queries have the most work, so they start first.
  let first = (tiles - 1 - group % tiles) * ROWS;
  let split = group / tiles % SPLITS;
  let head = group / (tiles * SPLITS) % HEADS;
  let batch = group / (tiles * SPLITS * HEADS);
  let team = i32(u32(lane) / u32(MEMBERS));
  let member = i32(u32(lane) % u32(MEMBERS));
{% for c in columns %}
  let column{{ c }} = 4 * min(member + {{ c }} * MEMBERS, VALUE_VECTORS - 1);
{% endfor %}

{% for u in quads %}
  let quad{{ u }} = team + {{ u }} * TEAMS;
  let query{{ u }} = first + 4 * quad{{ u }};
  for (var d = member; d < KEY_VECTORS; d += MEMBERS) {
{% for r in range(4) %}
    let q{{ r }} = load4_q(batch, head, min(query{{ u }} + {{ r }}, QUERIES - 1), 4 * d);
{% endfor %}
{% for l in lanes %}
    queries[(4 * d + {{ loop.index0 }}) * QUADS + quad{{ u }}] = vec4(q0.{{ l }}, q1.{{ l }}, q2.{{ l }}, q3.{{ l }});
{% endfor %}
  }
  var peak{{ u }} = vec4(-infinity());
  var total{{ u }} = vec4(0.0);
{% for c in columns %}{% for l in lanes %}
  var sum{{ u }}_{{ c }}{{ l }} = vec4(0.0);
{% endfor %}{% endfor %}

{% endfor %}
  let end = {{ "min(KEYS, first + ROWS)" if causal else "min(KEYS, (split + 1) * SPAN)" if SPAN else "KEYS" }};
  for (var start = split * SPAN; start < end; start += CHUNK) {
    let count = {{ "min(CHUNK, end - start)" if ragged or causal else "CHUNK" }};
    var is_needed = {{ "false" if mask else "true" }};
{% for u in quads %}{% for n in keys %}
    var score{{ u }}_{{ n }} = vec4(0.0);
    let added{{ u }}_{{ n }} = biases(batch, head, query{{ u }}, start + min(member + {{ n }} * MEMBERS, count - 1));
{% if mask %}
    is_needed |= !are_hidden(added{{ u }}_{{ n }});
{% endif %}
{% endfor %}{% endfor %}
    for (var base = 0; base < KEY_VECTORS; base += DEPTH) {
      let depth = {{ "min(DEPTH, KEY_VECTORS - base)" if KEY_VECTORS % DEPTH else "DEPTH" }};
      // Loads start before the barrier, so that they wait while slower invocations finish.
{% set loads = range((tile.chunk * DEPTH + THREADS - 1) // THREADS) %}
{% for n in loads %}
      let key{{ n }} = i32(u32(lane + {{ n * THREADS }}) / u32(DEPTH));
      let d{{ n }} = i32(u32(lane + {{ n * THREADS }}) % u32(DEPTH));
      let next{{ n }} = load4_k(batch, head / KEY_SHARING, start + min(key{{ n }}, count - 1), 4 * (base + min(d{{ n }}, depth - 1)));
{% endfor %}
      workgroupBarrier();
{% for n in loads %}
      {{ "if (key%d < CHUNK) " % n if (n + 1) * THREADS > tile.chunk * DEPTH }}{ stage[key{{ n }} * KEY_PITCH + d{{ n }}] = next{{ n }}; }
{% endfor %}
      workgroupBarrier();
      if (is_needed) {
        for (var d = 0; d < depth; d++) {
{% for n in keys %}
          let k{{ n }} = stage[(member + {{ n }} * MEMBERS) * KEY_PITCH + d];
{% endfor %}
{% for u in quads %}{% for l in lanes %}
          let q{{ u }}{{ l }} = queries[(4 * (base + d) + {{ loop.index0 }}) * QUADS + quad{{ u }}];
{% for n in keys %}
          score{{ u }}_{{ n }} = fma(q{{ u }}{{ l }}, k{{ n }}.{{ l * 4 }}, score{{ u }}_{{ n }});
{% endfor %}
{% endfor %}{% endfor %}
        }
      }
    }

{% for u in quads %}
    var top{{ u }} = vec4(-infinity());
{% for n in keys %}
{% set score = "score%d_%d" % (u, n) %}
    {{ score }} = vec4({% for l in lanes %}masked({{ score }}.{{ l }}, added{{ u }}_{{ n }}.{{ l }}){{ ", " if not loop.last }}{% endfor %});
    {{ score }} = select(vec4(-infinity()), {{ score }}, member + {{ n }} * MEMBERS < count);
    top{{ u }} = max(top{{ u }}, {{ score }});
{% endfor %}
    shares[member * WEIGHT_PITCH + quad{{ u }}] = top{{ u }};
{% endfor %}
    workgroupBarrier();
    var counts = {{ "false" if mask else "true" }};
{% for u in quads %}
    {
      for (var other = 0; other < MEMBERS; other++) {
        top{{ u }} = max(top{{ u }}, shares[other * WEIGHT_PITCH + quad{{ u }}]);
      }
      let highest = max(peak{{ u }}, top{{ u }});
      let origin = vec4({% for l in lanes %}origin_of(highest.{{ l }}){{ ", " if not loop.last }}{% endfor %});
      let fade = exp(peak{{ u }} - origin);
      peak{{ u }} = highest;
      total{{ u }} *= fade;
{% for n in keys %}
      let weight{{ n }} = exp(score{{ u }}_{{ n }} - origin);
      total{{ u }} += weight{{ n }};
      stage[(member + {{ n }} * MEMBERS) * WEIGHT_PITCH + quad{{ u }}] = weight{{ n }};
{% endfor %}
{% for c in columns %}{% for l in lanes %}
      sum{{ u }}_{{ c }}{{ l }} *= fade.{{ l }};
{% endfor %}{% endfor %}
{% if mask %}
      counts |= any(bitcast<vec4<u32>>(exp(top{{ u }} - origin)) != vec4(0u));
{% endif %}
    }
{% endfor %}
    workgroupBarrier();

{% macro add_values(number) %}
{% for n in range(number) %}{% for c in columns %}
      let v{{ n }}_{{ c }} = load4_v(batch, head / VALUE_SHARING, start + key + {{ n }}, column{{ c }});
{% endfor %}{% endfor %}
{% for n in range(number) %}{% for u in quads %}
      let weights{{ n }}_{{ u }} = stage[(key + {{ n }}) * WEIGHT_PITCH + quad{{ u }}];
{% for c in columns %}{% for l in lanes %}
      sum{{ u }}_{{ c }}{{ l }} = fma(weights{{ n }}_{{ u }}.{{ l * 4 }}, v{{ n }}_{{ c }}, sum{{ u }}_{{ c }}{{ l }});
{% endfor %}{% endfor %}
{% endfor %}{% endfor %}
{%- endmacro %}
{% set at_once = 8 // columns | length %}
    let taken = select(0, count, counts);
    var key = 0;
    for (; key + {{ at_once }} <= taken; key += {{ at_once }}) {
{{ add_values(at_once) }}
    }
    for (; key < taken; key++) {
{{ add_values(1) }}
    }
  }

{% for u in quads %}
  shares[member * WEIGHT_PITCH + quad{{ u }}] = total{{ u }};
{% endfor %}
  workgroupBarrier();
{% for u in quads %}
  total{{ u }} = vec4(0.0);
  for (var other = 0; other < MEMBERS; other++) {
    total{{ u }} += shares[other * WEIGHT_PITCH + quad{{ u }}];
  }
{% for c in columns %}{% for l in lanes %}
  if (query{{ u }} + {{ loop.index0 }} < QUERIES && member + {{ c }} * MEMBERS < VALUE_VECTORS) {
    finish(batch, query{{ u }} + {{ loop.index0 }}, head, split, member + {{ c }} * MEMBERS, sum{{ u }}_{{ c }}{{ l }}, peak{{ u }}.{{ l }}, total{{ u }}.{{ l }});
  }
{% endfor %}{% endfor %}
{% endfor %}
}
