{# The end of an online softmax, whose weights are exp(score - origin). #}
// While every key so far is hidden, there is no peak to measure from.
fn origin_of(peak: f32) -> f32 {
  return select(peak, 0.0, is_minus_infinity(peak));
}

fn averaged(sum: vec4<f32>, total: f32) -> vec4<f32> {
  // No weight exceeds 1, so an infinite total came from a NaN: some drivers make exp(NaN) infinite.
  let average = sum * select(nan(), 1.0 / total, is_finite(total));
  return select(average, vec4({{ literal(hidden_row) }}), bitcast<u32>(total) == 0u);
}
