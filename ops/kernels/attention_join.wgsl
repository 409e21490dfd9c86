{# Attention over all the keys, from each span's sums, peak and total. #}
{% include "attention_average.wgsl" %}

fn element4(batch: i32, query: i32, head: i32, column: i32) -> vec4<f32> {
  var peak = -infinity();
  var total = 0.0;
  var sum = vec4(0.0);
  // Four at a time, so that their loads wait together.
  for (var first = 0; first < SPLITS; first += 4) {
{% for n in range(4) %}
    let part{{ n }} = load4_parts(batch, query, head, min(first + {{ n }}, SPLITS - 1), column);
    let facts{{ n }} = load4_parts(batch, query, head, min(first + {{ n }}, SPLITS - 1), 4 * VALUE_VECTORS);
{% endfor %}
    let top = max(peak, max(max(facts0.x, facts1.x), max(facts2.x, facts3.x)));
    let fade = exp(peak - origin_of(top));
    peak = top;
    total *= fade;
    sum *= fade;
{% for n in range(4) %}
    if (first + {{ n }} < SPLITS) {
      let weight = exp(facts{{ n }}.x - origin_of(top));
      total += weight * facts{{ n }}.y;
      sum += weight * part{{ n }};
    }
{% endfor %}
  }
  return averaged(sum, total);
}
