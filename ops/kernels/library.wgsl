// Float arithmetic and activations with torch's answers for NaN and infinity.
//
// WGSL lets a driver assume that neither occurs, and drivers do: `max`, `min` and `clamp` swallow
// NaN, and comparisons get inverted. So special values are recognised by their bits,
// with the functions of bits.wgsl.

fn is_nonzero(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) != 0u;
}

fn has_sign_bit(x: f32) -> bool {
  return bitcast<i32>(x) < 0;
}

fn neither_nan(a: f32, b: f32) -> bool {
  return !(is_nan(a) | is_nan(b));
}

fn keep_nan(x: f32, y: f32) -> f32 {
  return select(y, x, is_nan(x));
}

fn copy_sign(magnitude: f32, signed_like: f32) -> f32 {
  let sign_bit = bitcast<u32>(signed_like) & 0x80000000u;
  return bitcast<f32>((bitcast<u32>(magnitude) & 0x7fffffffu) | sign_bit);
}

// An integer that orders as the float does. The zeros are equal, and NaN is greatest.
fn sort_key(x: f32) -> i32 {
  let magnitude = bitcast<i32>(x) & 0x7fffffff;
  return select(select(magnitude, -magnitude, has_sign_bit(x)), 0x7fffffff, is_nan(x));
}

fn maximum(a: f32, b: f32) -> f32 {
  return keep_nan(a, keep_nan(b, max(a, b)));
}

fn minimum(a: f32, b: f32) -> f32 {
  return keep_nan(a, keep_nan(b, min(a, b)));
}

// Compilers fold `x * 0.0` and `x - x` to zero, whatever x is.
fn zero_if_finite(x: f32, zero: f32) -> f32 {
  return select(nan(), zero, is_finite(x));
}

// GPUs multiply by a reciprocal, so 21 / 7 may fall just short of 3, and then floor to 2.
// And lavapipe gives 0 for a division by a constant zero.
fn divide(a: f32, b: f32) -> f32 {
  let quotient = select(a * copy_sign(infinity(), b), a / b, is_nonzero(b));
  let whole = round(quotient);
  let snapped = select(quotient, whole, whole * b == a);
  let undefined = !(is_nonzero(a) | is_nonzero(b)) | !(is_finite(a) | is_finite(b)) | is_nan(b);
  return select(snapped, nan(), undefined);
}

// Exact on perfect squares, for the same reason.
fn square_root(x: f32) -> f32 {
  let root = sqrt(x);
  let whole = round(root);
  let snapped = select(root, whole, whole * whole == x);
  return select(select(x, snapped, is_finite(x)), nan(), x < 0.0);
}

fn inverse_root(x: f32) -> f32 {
  let root = select(copy_sign(infinity(), x), inverseSqrt(x), is_nonzero(x));
  return keep_nan(x, select(select(root, 0.0, is_infinite(x)), nan(), x < 0.0));
}

// C's fmod, which is exact: long division of the mantissas, in at most 32 trips.
fn truncated_remainder(a: f32, b: f32) -> f32 {
  let top = bitcast<u32>(a) & 0x7fffffffu;
  let bottom = bitcast<u32>(b) & 0x7fffffffu;
  if (!is_finite(a) || is_nan(b) || bottom < 0x800000u) {
    return nan();
  }
  if (top < bottom) {
    return a;
  }
  let divisor = (bottom & 0x7fffffu) | 0x800000u;
  var rest = ((top & 0x7fffffu) | 0x800000u) % divisor;
  for (var shift = i32(top >> 23u) - i32(bottom >> 23u); shift > 0; shift -= 8) {
    rest = (rest << u32(min(shift, 8))) % divisor;
  }
  return copy_sign(f32(rest) * 0x1p-23f * from_bits((bottom >> 23u) << 23u), a);
}

fn crosses_zero(rest: f32, b: f32) -> bool {
  return is_nonzero(rest) & (has_sign_bit(rest) != has_sign_bit(b));
}

fn floored_remainder(a: f32, b: f32) -> f32 {
  let rest = truncated_remainder(a, b);
  return select(rest, rest + b, crosses_zero(rest, b));
}

fn floored_quotient(a: f32, b: f32) -> f32 {
  let rest = truncated_remainder(a, b);
  let whole = round((a - rest) / b) - f32(crosses_zero(rest, b));
  return select(divide(a, b), keep_nan(rest, whole), is_nonzero(b));
}

// The nearest float16. `quantizeToF16` rounds towards zero on some drivers.
fn round_to_half(x: f32) -> f32 {
  let bits = bitcast<u32>(abs(x));
  let normal = from_bits((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
  let rounded = select(normal, round(abs(x) * 0x1p24f) * 0x1p-24f, bits < 0x38800000u);
  return keep_nan(x, copy_sign(select(rounded, infinity(), bits >= 0x477ff000u), x));
}

fn round_to_bfloat(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  return keep_nan(x, bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u));
}

// NVIDIA's compiler turns `select(x, 0.0, x < 0.0)` into a `max`, which swallows NaN.
fn relu(x: f32) -> f32 {
  return keep_nan(x, max(x, 0.0));
}

// For bounds that are not NaN.
fn bounded(x: f32, low: f32, high: f32) -> f32 {
  return keep_nan(x, min(max(x, low), high));
}

fn sigmoid(x: f32) -> f32 {
  return keep_nan(x, 1.0 / (1.0 + exp(-x)));
}

fn silu(x: f32) -> f32 {
  return x / (1.0 + exp(-x));
}

fn hard_gate(x: f32) -> f32 {
  return saturate(x * (1.0 / 6.0) + 0.5);
}

fn gelu(x: f32) -> f32 {
  let tail = 0.5 * gaussian_tail(abs(x) * 0.7071067811865476);
  return x * select(1.0 - tail, tail, x < 0.0);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which neither overflows nor cancels.
fn gelu_tanh(x: f32) -> f32 {
  return x / (1.0 + exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)));
}

fn softplus(x: f32) -> f32 {
  return relu(x) + log_one_plus(exponential(-abs(x)));
}

fn log_add_exp(a: f32, b: f32) -> f32 {
  let top = maximum(a, b);
  return select(top, top + log_one_plus(exp(-abs(a - b))), is_finite(top));
}

fn hypotenuse(a: f32, b: f32) -> f32 {
  let long = maximum(abs(a), abs(b));
  let ratio = select(0.0, min(abs(a), abs(b)) / long, is_nonzero(long));
  return select(long * sqrt(1.0 + ratio * ratio), infinity(), is_infinite(a) | is_infinite(b));
}

// The weight of a sample at some distance, in cubic convolution with parameter `a`.
fn cubic_weight(distance: f32, a: f32) -> f32 {
  let x = abs(distance);
  let near = ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0;
  let far = ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a;
  return select(select(0.0, far, x < 2.0), near, x <= 1.0);
}

// a / b rounded to the nearest float, for numbers below 2^24. A GPU's division may be further off.
fn rounded_ratio(a: i32, b: i32) -> f32 {
  let top = u32(a) << u32(countLeadingZeros(a) - 8);
  let bottom = u32(b) << u32(countLeadingZeros(b) - 8);
  var quotient = top / bottom;
  var rest = top % bottom;
  for (var step = 0; step < 4; step++) {
    quotient = (quotient << 7u) | ((rest << 7u) / bottom);
    rest = (rest << 7u) % bottom;
  }
  // No such ratio lies halfway between two floats, so there is no tie to break.
  let spare = max(8 - i32(countLeadingZeros(quotient)), 1);
  let mantissa = ((quotient >> u32(spare - 1)) + 1u) >> 1u;
  return ldexp(f32(mantissa), spare - 28 + countLeadingZeros(b) - countLeadingZeros(a));
}
