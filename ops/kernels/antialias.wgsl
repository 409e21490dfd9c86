// Resizes axis 2 of x: each new pixel is a weighted mean of the old ones within RADIUS.
fn element4(batch: i32, row: i32, column: i32, channel: i32) -> vec4<f32> {
  let centre = SCALE * (f32(column) + 0.5);
  let end = min(i32(centre + RADIUS + 0.5), LENGTH);
  var total = vec4(0.0);
  var weights = 0.0;
  for (var at = max(i32(centre - RADIUS + 0.5), 0); at < end; at++) {
    let apart = (f32(at) - centre + 0.5) / max(SCALE, 1.0);
    let weight = {{ "cubic_weight(apart, -0.5)" if mode == "cubic" else "max(1.0 - abs(apart), 0.0)" }};
    total += weight * load4_x(batch, row, at, channel);
    weights += weight;
  }
  return select(total / weights, total, weights == 0.0);
}
