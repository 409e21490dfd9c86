// Elementary functions, to a few units in the last place over their whole domain.
//
// WGSL promises little of its own: an absolute error for `log` near 1, 2^-11 for `sin` and only
// within one turn, and nothing for a negative base in `pow`. Only `exp` and `exp2` are relied on.

fn exponential(x: f32) -> f32 {
  return keep_nan(x, exp(x));
}

fn exp_minus_one(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0)));
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
  return select(exponential(x) - 1.0, series, abs(x) < 0.5);
}

// log(1 + x) for x from -0.3 to 0.42, as 2 atanh(x / (2 + x)).
fn log_series(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let z = s * s;
  return s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

// The logarithm in the base where log(2) is `of_two` and log(e) is `of_e`.
fn scaled_log(x: f32, of_two: f32, of_e: f32) -> f32 {
  let subnormal = bitcast<u32>(x) < 0x800000u;
  let bits = select(bitcast<i32>(x), bitcast<i32>(f32(bitcast<i32>(x))), subnormal);
  let exponent = (bits - 0x3f3504f3) >> 23u;
  let mantissa = bitcast<f32>(bits - (exponent << 23u));
  let y = f32(exponent - select(0, 149, subnormal)) * of_two + log_series(mantissa - 1.0) * of_e;
  let real = select(select(x, y, is_finite(x)), nan(), has_sign_bit(x));
  return select(-infinity(), real, is_nonzero(x));
}

fn logarithm(x: f32) -> f32 {
  return scaled_log(x, 0.6931471805599453, 1.0);
}

fn log_two(x: f32) -> f32 {
  return scaled_log(x, 1.0, 1.4426950408889634);
}

fn log_one_plus(x: f32) -> f32 {
  return select(logarithm(1.0 + x), log_series(x), abs(x) < 0.29);
}

// C's pow. Small whole exponents multiply, so that 3^4 is exactly 81.
fn power(base: f32, exponent: f32) -> f32 {
  let is_whole = floor(exponent) == exponent;
  let magnitude = abs(base);
  var y = exp2(exponent * log_two(magnitude));
  if (is_whole && exponent > 0.0 && exponent < 32.0) {
    let n = u32(exponent);
    let second = magnitude * magnitude;
    let fourth = second * second;
    let eighth = fourth * fourth;
    y = select(1.0, magnitude, (n & 1u) != 0u) * select(1.0, second, (n & 2u) != 0u);
    y *= select(1.0, fourth, (n & 4u) != 0u) * select(1.0, eighth, (n & 8u) != 0u);
    y *= select(1.0, eighth * eighth, (n & 16u) != 0u);
  }
  y = select(y, 1.0, magnitude == 1.0);
  let is_odd = is_whole & (floor(exponent * 0.5) * 2.0 != exponent);
  y = select(y, copy_sign(y, base), is_odd);
  let is_complex = (base < 0.0) & is_finite(base) & !is_whole;
  y = select(y, nan(), is_complex | !neither_nan(base, exponent));
  return select(y, 1.0, !is_nonzero(exponent) | (bitcast<u32>(base) == 0x3f800000u));
}

fn hyperbolic_tangent(x: f32) -> f32 {
  let grown = exp_minus_one(2.0 * min(abs(x), 15.0));
  return keep_nan(x, copy_sign(select(grown / (grown + 2.0), 1.0, abs(x) > 9.1), x));
}

// e^|x| / 2, which is finite for a while after e^|x| is not.
fn half_exp(x: f32) -> f32 {
  return select(0.5 * exponential(abs(x)), exp(abs(x) - 0.6931471805599453), abs(x) > 80.0);
}

fn hyperbolic_sine(x: f32) -> f32 {
  let grown = exp_minus_one(abs(x));
  return copy_sign(select(half_exp(x), 0.5 * (grown + grown / (grown + 1.0)), abs(x) < 10.0), x);
}

fn hyperbolic_cosine(x: f32) -> f32 {
  return half_exp(x) + 0.5 * exp(-abs(x));
}

fn area_sine(x: f32) -> f32 {
  let near = log_one_plus(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
  return copy_sign(select(logarithm(abs(x)) + 0.6931471805599453, near, abs(x) < 1e4), x);
}

fn area_cosine(x: f32) -> f32 {
  let past = x - 1.0;
  let near = log_one_plus(past + sqrt(past * (x + 1.0)));
  return select(select(logarithm(x) + 0.6931471805599453, near, x < 1e4), nan(), x < 1.0);
}

fn area_tangent(x: f32) -> f32 {
  return 0.5 * (log_one_plus(x) - log_one_plus(-x));
}

// sin(x + quarters * pi / 2), for x >= 0.
//
// The angle is reduced in integers (Payne and Hanek), because compilers reorder the float
// subtractions of the usual method: the mantissa times 96 bits of 1 / (2 pi) gives turns, modulo 1.
fn shifted_sine(x: f32, quarters: u32) -> f32 {
  var digits = array(
    0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau,
  );
  let bits = bitcast<u32>(x);
  let offset = max(bits >> 23u, 118u) - 118u;
  let word = offset >> 5u;
  let shift = offset & 31u;
  let high = (digits[word] << shift) | ((digits[word + 1u] >> 1u) >> (31u - shift));
  let low = (digits[word + 1u] << shift) | ((digits[word + 2u] >> 1u) >> (31u - shift));
  let lowest = (digits[word + 2u] << shift) | ((digits[word + 3u] >> 1u) >> (31u - shift));
  let mantissa = (bits & 0x7fffffu) | 0x800000u;
  let fraction = mantissa * low + high_product(mantissa, lowest);
  let turns = mantissa * high + high_product(mantissa, low) + u32(fraction < mantissa * low);
  let is_small = x < 0.78;
  let quadrant = select((turns + 0x20000000u) >> 30u, 0u, is_small);
  let rest = f32(bitcast<i32>(turns - (quadrant << 30u))) + f32(fraction) * 0x1p-32f;
  let r = select(rest * 1.4629180792671596e-9, x, is_small);
  let z = r * r;
  let odd = r + r * z * (-1.6666654611e-1 + z * (8.3321608736e-3 - z * 1.9515295891e-4));
  let even = 1.0 + z * (-0.5 + z * (4.166664568e-2 + z * (-1.388731625e-3 + z * 2.443315712e-5)));
  let y = select(odd, even, ((quadrant + quarters) & 1u) != 0u);
  return select(nan(), select(y, -y, ((quadrant + quarters) & 2u) != 0u), is_finite(x));
}

fn sine(x: f32) -> f32 {
  return shifted_sine(abs(x), select(0u, 2u, has_sign_bit(x)));
}

fn cosine(x: f32) -> f32 {
  return shifted_sine(abs(x), 1u);
}

// C's atan2, on the polynomial of Cephes.
fn angle(y: f32, x: f32) -> f32 {
  let long = max(abs(x), abs(y));
  let slope = select(min(abs(x), abs(y)) / long, 1.0, abs(x) == abs(y));
  let ratio = select(0.0, slope, is_nonzero(long));
  let is_steep = ratio > 0.41421356;
  let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_steep);
  let z = t * t;
  let curve = ((8.05374449538e-2 * z - 1.38776856032e-1) * z + 1.99777106478e-1) * z;
  var turned = (curve - 3.33329491539e-1) * z * t + t + select(0.0, 0.7853981633974483, is_steep);
  turned = select(turned, 1.5707963267948966 - turned, abs(y) > abs(x));
  turned = select(turned, 3.141592653589793 - turned, has_sign_bit(x));
  return select(nan(), copy_sign(turned, y), neither_nan(x, y));
}

// sqrt(1 - x^2), without cancellation.
fn other_side(x: f32) -> f32 {
  return square_root((1.0 - x) * (1.0 + x));
}

// erfc(x) exp(x^2 - less) for x >= 0: the Chebyshev fit of Numerical Recipes, good to 1.2e-7 of it.
fn scaled_tail(x: f32, less: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.5 * x);
  let inner = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277)));
  let outer = 1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * inner)));
  return t * exp(t * outer - 1.26551223 - less);
}

fn gaussian_tail(x: f32) -> f32 {
  return scaled_tail(x, x * x);
}

fn error_function(x: f32) -> f32 {
  let z = x * x;
  let tail = 1.0 / 10.0 + z * (-1.0 / 42.0 + z * (1.0 / 216.0 + z * (-1.0 / 1320.0 + z / 9360.0)));
  let series = 1.1283791670955126 * x * (1.0 + z * (-1.0 / 3.0 + z * tail));
  return keep_nan(x, select(copy_sign(1.0 - gaussian_tail(abs(x)), x), series, z < 0.36));
}

fn error_complement(x: f32) -> f32 {
  let tail = gaussian_tail(abs(x));
  return keep_nan(x, select(tail, 2.0 - tail, x < 0.0));
}

// Giles, "Approximating the erfinv function" (2010).
fn inverse_error_function(x: f32) -> f32 {
  let w = -logarithm((1.0 - x) * (1.0 + x));
  let u = w - 2.5;
  var near = -4.39150654e-6 + u * (-3.5233877e-6 + u * (3.43273939e-7 + u * 2.81022636e-8));
  near = -0.00417768164 + u * (-0.00125372503 + u * (0.00021858087 + u * near));
  near = 1.50140941 + u * (0.246640727 + u * near);
  let v = sqrt(w) - 3.0;
  var far = -0.00367342844 + v * (0.00134934322 + v * (0.000100950558 - v * 0.000200214257));
  far = 0.00943887047 + v * (-0.0076224613 + v * (0.00573950773 + v * far));
  far = 2.83297682 + v * (1.00167406 + v * far);
  return select(w, select(far, near, w < 5.0), is_finite(w)) * x;
}
