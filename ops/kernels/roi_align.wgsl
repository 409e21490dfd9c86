// Four channels of one bin of one box: the mean of bilinear samples on an even grid.
fn sample(image: i32, wanted: vec2<f32>, channel: i32) -> vec4<f32> {
  let sides = vec2(WIDTH, HEIGHT);
  if (any(wanted < vec2(-1.0)) || any(wanted > vec2<f32>(sides))) {
    return vec4(0.0);
  }
  let at = clamp(wanted, vec2(0.0), vec2<f32>(sides - 1));
  let low = vec2<i32>(at);
  let high = min(low + 1, sides - 1);
  let far = at - vec2<f32>(low);
  let near = 1.0 - far;
  let top = near.x * load4_x(image, low.y, low.x, channel) + far.x * load4_x(image, low.y, high.x, channel);
  let bottom = near.x * load4_x(image, high.y, low.x, channel) + far.x * load4_x(image, high.y, high.x, channel);
  return near.y * top + far.y * bottom;
}

fn corner(box: i32, first: i32) -> vec2<f32> {
  let scaled = vec2(load_boxes(box, first), load_boxes(box, first + 1)) * SCALE;
  return vec2(settled(scaled.x), settled(scaled.y)) - select(0.0, 0.5, ALIGNED);
}

fn element4(box: i32, row: i32, column: i32, channel: i32) -> vec4<f32> {
  let image = load_boxes(box, 0);
  let start = corner(box, 1);
  let span = corner(box, 3) - start;
  let size = select(max(span, vec2(1.0)), span, ALIGNED);
  let bin = vec2(divide(size.x, f32(COLUMNS)), divide(size.y, f32(ROWS)));
  let grid = select(max(ceil(bin), vec2(0.0)), vec2(f32(RATIO)), RATIO > 0);
  let is_known = is_finite(image) & is_finite(span.x) & is_finite(span.y);
  if (!is_known || image < 0.0 || image >= f32(IMAGES) || grid.x * grid.y > f32(SAMPLES)) {
    fault();
    return vec4(0.0);
  }
  let origin = start + vec2(f32(column), f32(row)) * bin;
  let count = i32(grid.x * grid.y);
  var total = vec4(0.0);
  for (var n = 0; n < count; n++) {
    let step = vec2(f32(n % i32(grid.x)), f32(n / i32(grid.x))) + 0.5;
    total += sample(i32(image), origin + step * bin / grid, channel);
  }
  return total / f32(max(count, 1));
}
