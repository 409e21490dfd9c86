// Resizes axis 2 of x: each new pixel is a weighted mean of the old ones within `radius`.
fn element4(batch: i32, row: i32, column: i32, channel: i32) -> vec4<f32> {
  // torch leaves a side alone if its length stays, whatever the factor.
  let scale = select({{ side.scale }}, 1.0, {{ side.length - side.count }} == 0);
  let radius = REACH * max(scale, 1.0);
  let centre = scale * (f32(column) + 0.5);
  let end = min(i32(centre + radius + 0.5), {{ side.length }});
  var total = vec4(0.0);
  var weights = 0.0;
  for (var at = max(i32(centre - radius + 0.5), 0); at < end; at++) {
    let apart = (f32(at) - centre + 0.5) / max(scale, 1.0);
    let weight = {{ "cubic_weight(apart, -0.5)" if mode == "cubic" else "max(1.0 - abs(apart), 0.0)" }};
    total += weight * load4_x(batch, row, at, channel);
    weights += weight;
  }
  return select(total / weights, total, weights == 0.0);
}
