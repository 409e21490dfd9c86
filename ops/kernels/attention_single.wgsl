{#
Attention of one query to CHUNK keys. Its time is that of waiting for memory, so every load is
started before the first barrier. A few invocations share each key's product, and then each has one
column of every SLICES-th value.
#}
{% set sharers = THREADS // CHUNK %}
{% set terms = range((KEY_VECTORS + sharers - 1) // sharers) %}
{% set slices = [THREADS // VALUE_VECTORS, 16] | min %}
{% set turns = range((CHUNK + slices - 1) // slices) %}
const SHARERS = {{ sharers }};
const SLICES = {{ slices }};

var<workgroup> query: array<vec4<f32>, KEY_VECTORS>;
var<workgroup> products: array<f32, THREADS>;
var<workgroup> scores: array<f32, CHUNK>;
var<workgroup> sums: array<vec4<f32>, SLICES * VALUE_VECTORS>;
var<workgroup> totals: array<f32, SLICES>;

{% include "attention_common.wgsl" %}

{% include "attention_finish.wgsl" %}

fn kernel(group: i32, lane: i32) {
  let split = group % SPLITS;
  let head = group / SPLITS % HEADS;
  let batch = group / (SPLITS * HEADS);
  let start = split * CHUNK;
  let count = min(CHUNK, KEYS - start);

  let key = start + min(lane / SHARERS, count - 1);
{% for n in terms %}
  let d{{ n }} = lane % SHARERS + {{ n * sharers }};
  let key{{ n }} = load4_k(batch, head / KEY_SHARING, key, 4 * min(d{{ n }}, KEY_VECTORS - 1));
{% endfor %}
  let added = bias(batch, head, 0, start + min(lane, count - 1));
  let column = lane % VALUE_VECTORS;
  let slice = lane / VALUE_VECTORS;
{% for n in turns %}
  let value{{ n }} = load4_v(batch, head / VALUE_SHARING, start + min(slice + {{ n }} * SLICES, count - 1), 4 * column);
{% endfor %}
  if (lane < KEY_VECTORS) {
    query[lane] = load4_q(batch, head, 0, 4 * lane);
  }
  workgroupBarrier();

  var product = 0.0;
{% for n in terms %}
  {{ "if (d%d < KEY_VECTORS) " % n if (n + 1) * sharers > KEY_VECTORS }}{ product += dot(query[d{{ n }}], key{{ n }}); }
{% endfor %}
  products[lane] = product;
  workgroupBarrier();

  if (lane < CHUNK) {
    let whole = {% for n in range(sharers) %}products[lane * SHARERS + {{ n }}]{{ ";" if loop.last else " + " }}{% endfor %}

    scores[lane] = select(-infinity(), masked(whole, added), lane < count);
  }
  workgroupBarrier();

  var tops = vec4(-infinity());
  for (var n = 0; n < CHUNK / 4; n++) {
    tops = max(tops, vec4(scores[4 * n], scores[4 * n + 1], scores[4 * n + 2], scores[4 * n + 3]));
  }
  let peak = max(max(tops.x, tops.y), max(tops.z, tops.w));
  if (slice < SLICES) {
    var sum = vec4(0.0);
    var total = 0.0;
{% for n in turns %}
    if (slice + {{ n }} * SLICES < count) {
      let weight = exp(scores[slice + {{ n }} * SLICES] - origin_of(peak));
      sum += weight * value{{ n }};
      total += weight;
    }
{% endfor %}
    sums[lane] = sum;
    if (column == 0) {
      totals[slice] = total;
    }
  }
  workgroupBarrier();

  if (lane < VALUE_VECTORS) {
    var sum = vec4(0.0);
    var total = 0.0;
    for (var n = 0; n < SLICES; n++) {
      sum += sums[n * VALUE_VECTORS + lane];
      total += totals[n];
    }
    finish(batch, 0, head, split, lane, sum, peak, total);
  }
}
