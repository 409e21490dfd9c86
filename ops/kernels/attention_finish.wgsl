{# Stores four features of a result. With a SPAN they stay sums, followed by their peak and total. #}
fn finish(batch: i32, query: i32, head: i32, split: i32, column: i32, sum: vec4<f32>, peak: f32, total: f32) {
{% if SPAN %}
  store4(batch, query, head, split, 4 * column, sum);
  if (column == 0) {
    store4(batch, query, head, split, 4 * VALUE_VECTORS, vec4(peak, total, 0.0, 0.0));
  }
{% else %}
  store4(batch, query, head, 4 * column, averaged(sum, total));
{% endif %}
}
