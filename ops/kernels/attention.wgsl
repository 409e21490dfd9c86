{#
softmax(q k^T * scale + mask) v, with the scores never leaving workgroup memory. A workgroup takes
BLOCK queries of one head through the keys, CHUNK at a time, rescaling its sums when a later chunk
holds a larger score. For the scores an invocation has one key and every query; after that it has
one query, which it shares with the rest of its team, and some columns of the result.
#}
{% set team = THREADS // BLOCK %}
{% set columns = range((VALUE_VECTORS + team - 1) // team) %}
const TEAM = {{ team }};
const PITCH = CHUNK + 1;

var<workgroup> queries: array<vec4<f32>, BLOCK * KEY_VECTORS>;
var<workgroup> scores: array<f32, BLOCK * PITCH>;
var<workgroup> peaks: array<f32, THREADS>;

{% include "attention_common.wgsl" %}

fn kernel(group: i32, lane: i32) {
  let blocks = (QUERIES + BLOCK - 1) / BLOCK;
  let first = group % blocks * BLOCK;
  let head = group / blocks % HEADS;
  let batch = group / (blocks * HEADS);
  let own = lane / TEAM;
  let member = lane % TEAM;

  for (var item = lane; item < BLOCK * KEY_VECTORS; item += THREADS) {
    let query = min(first + item / KEY_VECTORS, QUERIES - 1);
    queries[item] = load4_q(batch, head, query, item % KEY_VECTORS * 4);
  }

  var peak = -infinity();
  var total = 0.0;
{% for c in columns %}
  let column{{ c }} = 4 * min(member + {{ c }} * TEAM, VALUE_VECTORS - 1);
  var sum{{ c }} = vec4(0.0);
{% endfor %}
  let keys = {{ "min(KEYS, first + BLOCK)" if causal else "KEYS" }};
  for (var start = 0; start < keys; start += CHUNK) {
    let count = {{ "KEYS" if CHUNK == KEYS and not causal else "min(CHUNK, keys - start)" }};
    workgroupBarrier();
    for (var key = lane; key < count; key += THREADS) {
{% for q in range(BLOCK) %}
      var score{{ q }} = 0.0;
{% endfor %}
      for (var d = 0; d < KEY_VECTORS; d++) {
        let k = load4_k(batch, head / KEY_SHARING, start + key, 4 * d);
{% for q in range(BLOCK) %}
        score{{ q }} += dot(queries[{{ q }} * KEY_VECTORS + d], k);
{% endfor %}
      }
{% for q in range(BLOCK) %}
      scores[{{ q }} * PITCH + key] = masked(score{{ q }}, bias(batch, head, first + {{ q }}, start + key));
{% endfor %}
    }
    workgroupBarrier();

    var top = peak;
    for (var key = member; key < count; key += TEAM) {
      top = max(top, scores[own * PITCH + key]);
    }
    peaks[lane] = top;
    workgroupBarrier();
    for (var other = 0; other < TEAM; other++) {
      top = max(top, peaks[own * TEAM + other]);
    }
    let origin = origin_of(top);
    for (var key = member; key < count; key += TEAM) {
      scores[own * PITCH + key] = exp(scores[own * PITCH + key] - origin);
    }
    let fade = exp(peak - origin);
    peak = top;
    total *= fade;
{% for c in columns %}
    sum{{ c }} *= fade;
{% endfor %}
    workgroupBarrier();

    for (var key = 0; key < count; key++) {
      let weight = scores[own * PITCH + key];
      total += weight;
{% for c in columns %}
      sum{{ c }} += weight * load4_v(batch, head / VALUE_SHARING, start + key, column{{ c }});
{% endfor %}
    }
  }

{% for c in columns %}
  if (first + own < QUERIES && member + {{ c }} * TEAM < VALUE_VECTORS) {
    store4(batch, first + own, head, column{{ c }}, averaged(sum{{ c }}, total));
  }
{% endfor %}
}
