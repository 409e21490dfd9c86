{# The steps of a Fourier transform. Each element is one complex number: the last axis, of 2. #}
fn times(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
  return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

{% if step in ("roots", "chirp") %}
// The point `k / n` of the way round the unit circle. Whole quarters are taken off in integers, so
// that they are exact, and long transforms lose nothing to the size of their angles.
fn turned(k: i32, n: i32) -> vec4<f32> {
  let quarters = (8 * k + n) / (2 * n);
  let rest = f32(4 * k - quarters * n) / f32(n) * 1.5707963267948966;
  var point = vec2(cosine(rest), sine(rest));
  point = select(point, vec2(-point.y, point.x), (quarters & 1) != 0);
  point = select(point, -point, (quarters & 2) != 0);
  return vec4(point.x, select(-point.y, point.y, INVERSE), 0.0, 0.0);
}

{% endif %}
{% if step == "roots" %}
fn element4(k: i32, part: i32) -> vec4<f32> {
  return turned(k, LENGTH);
}
{% elif step == "chirp" %}
// Even about 0, which makes its spectrum's conjugate the spectrum of its conjugate.
fn element4(outer: i32, place: i32, inner: i32, part: i32) -> vec4<f32> {
  let k = min(place, PADDED - place);
  // The square, modulo the period, a bit at a time: it does not fit 32 bits.
  var square = 0;
  for (var bit = 24; bit >= 0; bit--) {
    square = (2 * square + k * ((k >> u32(bit)) & 1)) % (2 * LENGTH);
  }
  return select(vec4(0.0), turned(square, 2 * LENGTH), k < LENGTH);
}
{% elif step == "product" %}
fn element4(outer: i32, k: i32, inner: i32, part: i32) -> vec4<f32> {
  let factor = load4_factors(0, k, 0, 0).xy * vec2(SCALE, select(SCALE, -SCALE, CONJUGATE));
  return vec4(times(load4_x(outer, k, inner, 0).xy, factor), 0.0, 0.0);
}
{% else %}
// Joins transforms of length DONE, which lie APART, into ones of length SPAN. Past GIVEN, x is 0.
fn element4(outer: i32, k: i32, inner: i32, part: i32) -> vec4<f32> {
  let advance = k % SPAN * STEP;
  var phase = 0;
  var total = vec2(0.0);
  for (var at = k / SPAN * DONE + k % DONE; at < GIVEN; at += APART) {
    total += times(load4_x(outer, at, inner, 0).xy, load4_roots(phase, 0).xy);
    phase += advance - select(0, LENGTH, phase + advance >= LENGTH);
  }
  return vec4(total, 0.0, 0.0);
}
{% endif %}
