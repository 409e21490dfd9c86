// The special functions that densities and windows are made of.

// For x >= 0. Below 8 it is brought next to 2, where a least-squares fit keeps the zero exact.
fn positive_log_gamma(x: f32) -> f32 {
  let steps = round(min(x, 8.0)) - 2.0;
  let t = x - (steps + 2.0);
  let high = -0.00736634468 + t * (0.00287882691 + t * (-0.00131276862 + t * 0.000570346921));
  let near_two = t * (0.422784343 + t * (0.322467018 + t * (-0.0673532729 + t * (0.0205816306 + t * high))));
  var product = select(1.0, x, steps < 0.0) * select(1.0, x + 1.0, steps < -1.0);
  // A fixed count: under fast maths, a loop up to NaN never ends.
  for (var step = 1.0; step <= 6.0; step += 1.0) {
    product *= select(1.0, x - step, step <= steps);
  }
  let small = near_two + sign(steps) * logarithm(product);
  let series = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * x * x)) / (x * x)) / x;
  let stirling = (x - 0.5) * (logarithm(x) - 1.0) + 0.4189385332046727 + series;
  return select(stirling, small, x < 8.0);
}

fn log_gamma(x: f32) -> f32 {
  let positive = positive_log_gamma(abs(x));
  let wave = sine(3.141592653589793 * abs(x - round(x)));
  let reflected = 1.1447298858494002 - logarithm(wave) - logarithm(abs(x)) - positive;
  let is_pole = is_infinite(x) | ((x <= 0.0) & (x == round(x)));
  return keep_nan(x, select(select(positive, reflected, x < 0.0), infinity(), is_pole));
}

fn digamma(x: f32) -> f32 {
  var y = select(x, 1.0 - x, x < 0.0);
  var skipped = 0.0;
  for (var step = 0; step < 6 && y < 6.0; step++) {
    skipped += 1.0 / y;
    y += 1.0;
  }
  let z = 1.0 / (y * y);
  let series = z * (1.0 / 12.0 - z * (1.0 / 120.0 - z * (1.0 / 252.0 - z / 240.0)));
  let positive = logarithm(y) - 0.5 / y - series - skipped;
  let turn = 3.141592653589793 * (x - round(x));
  let reflected = positive - 3.141592653589793 * cosine(turn) / sine(turn);
  let value = select(positive, select(reflected, nan(), x == round(x)), x < 0.0);
  return keep_nan(x, select(copy_sign(infinity(), -x), value, is_nonzero(x)));
}

// The sum of (q + k)^-s for q > 0: nine terms, and the rest by Euler and Maclaurin.
fn positive_zeta(s: f32, q: f32) -> f32 {
  var total = 0.0;
  for (var k = 0.0; k < 9.0; k += 1.0) {
    total += exp2(-s * log_two(q + k));
  }
  let w = q + 9.0;
  let third = (s + 3.0) * (s + 4.0) / (42.0 * w * w);
  let series = s / (12.0 * w) * (1.0 - (s + 1.0) * (s + 2.0) / (60.0 * w * w) * (1.0 - third));
  let rest = exp2((1.0 - s) * log_two(w));
  return total + select(0.0, rest * (1.0 / (s - 1.0) + (0.5 + series) / w), rest > 0.0);
}

// Hurwitz's. The terms below zero are the difference of two such sums.
fn zeta(s: f32, q: f32) -> f32 {
  var total = positive_zeta(s, select(q, q - floor(q), q < 0.0));
  if (q < 0.0) {
    let below = positive_zeta(s, ceil(q) - q) - positive_zeta(s, 1.0 - q);
    total = select(nan(), total + select(-below, below, floor(s * 0.5) * 2.0 == s), s == floor(s));
  }
  let is_pole = !is_nan(q) & (q <= 0.0) & (q == floor(q));
  total = select(select(nan(), total, neither_nan(s, q)), infinity(), is_pole);
  return select(select(nan(), infinity(), s == 1.0), total, is_nan(s) | (s > 1.0));
}

// exp(x^2) erfc(x).
fn scaled_error_complement(x: f32) -> f32 {
  let tail = scaled_tail(abs(x), 0.0);
  return keep_nan(x, select(tail, 2.0 * exp(x * x) - tail, x < 0.0));
}

// In the tails, where 2p - 1 would lose p, Newton's method on the logarithm of the distribution.
fn normal_quantile(p: f32) -> f32 {
  let tail = min(p, 1.0 - p);
  let wanted = logarithm(tail);
  var z = sqrt(-2.0 * wanted);
  for (var step = 0; step < 4; step++) {
    let scaled = scaled_tail(z * 0.7071067811865476, 0.0);
    z += (logarithm(0.5 * scaled) - 0.5 * z * z - wanted) * scaled * 1.2533141373155001;
  }
  let far = copy_sign(select(infinity(), z, is_nonzero(tail)), p - 0.5);
  let near = 1.4142135623730951 * inverse_error_function(2.0 * p - 1.0);
  return select(select(far, near, tail > 0.05), nan(), is_nan(p) | (tail < 0.0));
}

// exp(-|x|) times the modified Bessel function of order 0 or 1: by its series, or its expansion.
fn scaled_bessel(x: f32, order: f32) -> f32 {
  let y = abs(x);
  var term = 1.0;
  var total = 1.0;
  for (var k = 1.0; k < 18.0; k += 1.0) {
    let odd = 2.0 * k - 1.0;
    term *= select((odd * odd - 4.0 * order) / (8.0 * k * y), y * y / (4.0 * k * (k + order)), y < 9.0);
    total += term;
  }
  let near = exp(-y) * select(1.0, 0.5 * y, order > 0.0);
  let value = total * select(0.3989422804014327 * inverse_root(y), near, y < 9.0);
  return keep_nan(x, select(value, copy_sign(value, x), order > 0.0));
}
