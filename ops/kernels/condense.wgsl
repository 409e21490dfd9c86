{#
Replaces each RUN pixels of x[image, pixel, channel] by two, which have the same mean and variance
in every channel. An invocation takes four channels of one run, whose pixels lie RUNS apart.
#}
fn kernel(group: i32, lane: i32) {
  let task = u32(group * THREADS + lane);
  let channel = i32(task % u32(VECTORS)) * 4;
  let run = i32(task / u32(VECTORS) % u32(RUNS));
  let image = i32(task / u32(VECTORS * RUNS));
  if (image >= IMAGES) {
    return;
  }
  // Sums are taken from the first pixel, so a large common offset costs no precision.
  let origin = load4_x(image, run, channel);
  var sum = vec4(0.0);
  var squares = vec4(0.0);
  for (var step = 1; step < RUN; step++) {
    let offset = settled4(load4_x(image, step * RUNS + run, channel) - origin);
    sum += offset;
    squares += offset * offset;
  }
  let mean = sum / f32(RUN);
  let deviation = sqrt(max(squares / f32(RUN) - mean * mean, vec4(0.0)));
  store4(image, 2 * run, channel, origin + (mean - deviation));
  store4(image, 2 * run + 1, channel, origin + (mean + deviation));
}
