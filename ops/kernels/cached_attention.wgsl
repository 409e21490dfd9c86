{#
One token's attention to a share of its keys, for a GROUP of query heads that have the same keys and
values. It takes CHUNK keys at a time, and fetches the next chunk meanwhile. SHARERS invocations
share each key's products. Then each invocation has one head and one column of every SLICES-th
value, with a running softmax of its own. Those are merged at the end.
#}
{% set sharers = THREADS // CHUNK %}
{% set terms = range((KEY_VECTORS + sharers - 1) // sharers) %}
{% set turns = range((CHUNK + SLICES - 1) // SLICES) %}
const SHARERS = {{ sharers }};
const PITCH = SHARERS + 1;

// The queries, and at the end the sums.
var<workgroup> vectors: array<vec4<f32>, {{ [THREADS, GROUP * KEY_VECTORS] | max }}>;
var<workgroup> products: array<f32, GROUP * CHUNK * PITCH>;
var<workgroup> scores: array<f32, GROUP * CHUNK>;
var<workgroup> tallies: array<vec2<f32>, GROUP * SLICES>;

{% include "cached_attention_common.wgsl" %}

{% include "attention_finish.wgsl" %}

{% macro fetch_keys(start, declare="") %}
{% for n in terms %}
  {{ declare }}key{{ n }} = fetch4_keys(entry_of(min({{ start }} + lane / SHARERS, end - 1)), kept_head, 4 * min(sharer + {{ n * sharers }}, KEY_VECTORS - 1));
{% endfor %}
{% endmacro %}
{% macro fetch_values(start, declare="") %}
{% for n in turns %}
  {{ declare }}value{{ n }} = fetch4_values(entry_of(min({{ start }} + slice + {{ n }} * SLICES, end - 1)), kept_head, 4 * column);
{% endfor %}
{% endmacro %}
fn kernel(group: i32, lane: i32) {
  let first_head = group % (HEADS / GROUP) * GROUP;
  let kept_head = first_head / KEY_SHARING;
  let token = group / (HEADS / GROUP) % QUERIES;
  let split = group / (HEADS / GROUP * QUERIES);
  let place = load4_places(token, 0);
  let share = share_of(seen_from(place), split);
  let end = share.y;
  if (share.x >= end) {
    if (lane < GROUP) {
      store4(0, token, first_head + lane, split, 4 * VALUE_VECTORS, vec4(-infinity(), 0.0, 0.0, 0.0));
    }
    return;
  }
  open_slot(place, share.x);

  let sharer = lane % SHARERS;
  let column = lane % VALUE_VECTORS;
  let team = min(lane / VALUE_VECTORS, GROUP * SLICES - 1);
  let own = team % GROUP;
  let slice = team / GROUP;
{{ fetch_keys("share.x", "var ") }}
{{ fetch_values("share.x", "var ") }}
  for (var item = lane; item < GROUP * KEY_VECTORS; item += THREADS) {
    vectors[item] = load4_query(token, first_head + item / KEY_VECTORS, 4 * (item % KEY_VECTORS));
  }
  workgroupBarrier();

  var peak = -infinity();
  var total = 0.0;
  var sum = vec4(0.0);
  for (var start = share.x; start < end; start += CHUNK) {
{% for g in range(GROUP) %}
    var product{{ g }} = 0.0;
{% endfor %}
{% for n in terms %}
    {{ "if (sharer + %d < KEY_VECTORS) " % (n * sharers) if (n + 1) * sharers > KEY_VECTORS }}{
      let key = widen_keys(key{{ n }});
{% for g in range(GROUP) %}
      product{{ g }} += dot(vectors[{{ g * KEY_VECTORS + n * sharers }} + sharer], key);
{% endfor %}
    }
{% endfor %}
{% for g in range(GROUP) %}
    products[({{ g }} * CHUNK + lane / SHARERS) * PITCH + sharer] = product{{ g }};
{% endfor %}
    let goes_on = start + CHUNK < end;
    if (goes_on) {
{{ fetch_keys("start + CHUNK") | indent(4, first=True) }}
    }
    workgroupBarrier();

    if (lane < GROUP * CHUNK) {
      let whole = {% for n in range(sharers) %}products[lane * PITCH + {{ n }}]{{ ";" if loop.last else " + " }}{% endfor %}

{% set added = " + bias_at(token, first_head + lane / CHUNK, place.y - start - lane % CHUNK)" %}
      scores[lane] = select(-infinity(), scaled(whole){{ added if DISTANCES }}, start + lane % CHUNK < end);
    }
    workgroupBarrier();

    var top = peak;
{% for n in turns %}
    let at{{ n }} = slice + {{ n }} * SLICES;
    let score{{ n }} = {{ "select(-infinity(), scores[own * CHUNK + at%d %% CHUNK], at%d < CHUNK)" % (n, n) if (n + 1) * SLICES > CHUNK else "scores[own * CHUNK + at%d]" % n }};
    top = max(top, score{{ n }});
{% endfor %}
    let origin = origin_of(top);
    let fade = exp(peak - origin);
    peak = top;
    total *= fade;
    sum *= fade;
{% for n in turns %}
    let weight{{ n }} = exp(score{{ n }} - origin);
    total += weight{{ n }};
    sum += weight{{ n }} * widen_values(value{{ n }});
{% endfor %}
    if (goes_on) {
{{ fetch_values("start + CHUNK") | indent(4, first=True) }}
    }
  }

  vectors[lane] = sum;
  if (lane == team * VALUE_VECTORS) {
    tallies[team] = vec2(peak, total);
  }
  workgroupBarrier();
  if (lane < GROUP * VALUE_VECTORS) {
{% for n in range(1, SLICES) %}
    peak = max(peak, tallies[own + {{ n }} * GROUP].x);
{% endfor %}
    total = 0.0;
    sum = vec4(0.0);
{% for n in range(SLICES) %}
    let weight{{ n }} = exp(tallies[own + {{ n }} * GROUP].x - origin_of(peak));
    total += weight{{ n }} * tallies[own + {{ n }} * GROUP].y;
    sum += weight{{ n }} * vectors[lane + {{ n }} * GROUP * VALUE_VECTORS];
{% endfor %}
    finish(0, token, first_head + own, split, column, sum, peak, total);
  }
}
