{#
Attention over all the keys, from each split's sums, peak and total. SLICES invocations share the
splits for each four features. A sink is one more score, which has no value.
#}
{% include "attention_average.wgsl" %}

const WIDTH = THREADS / SLICES;
{% if SLICES > 1 %}

var<workgroup> sums: array<vec4<f32>, THREADS>;
var<workgroup> tallies: array<vec2<f32>, THREADS>;
{% endif %}

{# A split that had no keys has a total of 0, and has written no sums. #}
{% macro merge(count) %}
    var top = peak;
{% for n in range(count) %}
    top = max(top, tally{{ n }}.x);
{% endfor %}
    let fade = exp(peak - origin_of(top));
    peak = top;
    total *= fade;
    sum *= fade;
{% for n in range(count) %}
    if (bitcast<u32>(tally{{ n }}.y) != 0u) {
      let weight = exp(tally{{ n }}.x - origin_of(top));
      total += weight * tally{{ n }}.y;
      sum += weight * part{{ n }};
    }
{% endfor %}
{% endmacro %}
fn kernel(group: i32, lane: i32) {
  let tasks = QUERIES * HEADS * VALUE_VECTORS;
  let task = min(group * WIDTH + lane % WIDTH, tasks - 1);
  let column = 4 * (task % VALUE_VECTORS);
  let head = task / VALUE_VECTORS % HEADS;
  let token = task / (VALUE_VECTORS * HEADS);
  let slice = lane / WIDTH;
  var peak = {{ "select(-infinity(), load_sinks(head), slice == 0)" if sinks else "-infinity()" }};
  var total = {{ "select(0.0, 1.0, slice == 0)" if sinks else "0.0" }};
  var sum = vec4(0.0);
  // Several at a time, so that their loads wait together.
  for (var first = slice; first < SPLITS; first += AT_ONCE * SLICES) {
{% for n in range(AT_ONCE) %}
    let split{{ n }} = min(first + {{ n }} * SLICES, SPLITS - 1);
    let part{{ n }} = load4_parts(0, token, head, split{{ n }}, column);
    let facts{{ n }} = load4_parts(0, token, head, split{{ n }}, 4 * VALUE_VECTORS);
    let tally{{ n }} = vec2(facts{{ n }}.x, select(0.0, facts{{ n }}.y, first + {{ n }} * SLICES < SPLITS));
{% endfor %}
{{ merge(AT_ONCE) }}
  }
{% if SLICES > 1 %}
  sums[lane] = sum;
  tallies[lane] = vec2(peak, total);
  workgroupBarrier();
  if (slice == 0) {
{% for n in range(SLICES - 1) %}
    let part{{ n }} = sums[lane + {{ n + 1 }} * WIDTH];
    let tally{{ n }} = tallies[lane + {{ n + 1 }} * WIDTH];
{% endfor %}
{{ merge(SLICES - 1) }}
  }
{% endif %}
  if (slice == 0 && group * WIDTH + lane < tasks) {
    store4(token, head, column, averaged(sum, total));
  }
}
