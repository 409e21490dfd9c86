// Integer arithmetic. An int64 is held in 32 bits, so the `checked` forms, which serve it, fault
// where the answer would not fit. Narrower types wrap, as they do in torch.

fn fault_if(condition: bool, value: i32) -> i32 {
  if (condition) {
    fault();
  }
  return value;
}

// The upper half of a 64-bit product.
fn high_product(a: u32, b: u32) -> u32 {
  let cross_terms = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let middle = (a & 0xffffu) * (b >> 16u) + (cross_terms & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (cross_terms >> 16u) + (middle >> 16u);
}

fn checked_add(a: i32, b: i32) -> i32 {
  let total = a + b;
  return fault_if(((a ^ total) & (b ^ total)) < 0, total);
}

fn checked_subtract(a: i32, b: i32) -> i32 {
  let difference = a - b;
  return fault_if(((a ^ b) & (a ^ difference)) < 0, difference);
}

fn checked_multiply(a: i32, b: i32) -> i32 {
  let unsigned_high = bitcast<i32>(high_product(bitcast<u32>(a), bitcast<u32>(b)));
  let high = unsigned_high - select(0, b, a < 0) - select(0, a, b < 0);
  return fault_if(high != ((a * b) >> 31u), a * b);
}

fn checked_shift_left(a: i32, b: i32) -> i32 {
  let shifted = shift_left(a, b);
  return fault_if((bitcast<u32>(b) < 64u) & (shift_right(shifted, b) != a), shifted);
}

fn shift_left(a: i32, b: i32) -> i32 {
  return select(0, a << bitcast<u32>(b), bitcast<u32>(b) < 32u);
}

fn shift_right(a: i32, b: i32) -> i32 {
  return a >> min(bitcast<u32>(b), 31u);
}

fn checked_truncate(x: f32) -> i32 {
  return fault_if(!(is_finite(x) & (x >= -0x1p31f) & (x < 0x1p31f)), i32(x));
}

// Division goes through magnitudes: drivers disagree about `%` of a negative number.
fn integer_quotient(a: i32, b: i32) -> i32 {
  let magnitude = bitcast<i32>(bitcast<u32>(abs(a)) / bitcast<u32>(abs(b)));
  let overflows = (magnitude < 0) & ((a ^ b) >= 0);
  return fault_if((b == 0) | overflows, select(magnitude, -magnitude, (a ^ b) < 0));
}

fn integer_remainder(a: i32, b: i32) -> i32 {
  let magnitude = bitcast<i32>(bitcast<u32>(abs(a)) % bitcast<u32>(abs(b)));
  return fault_if(b == 0, select(magnitude, -magnitude, a < 0));
}

fn floored_integer_quotient(a: i32, b: i32) -> i32 {
  let quotient = integer_quotient(a, b);
  return quotient - i32(((a ^ b) < 0) & (quotient * b != a));
}

fn floored_integer_remainder(a: i32, b: i32) -> i32 {
  let rest = integer_remainder(a, b);
  return rest + select(0, b, (rest != 0) & ((rest ^ b) < 0));
}

// By squaring, in at most 31 trips. A negative exponent gives 0, unless the base is 1 or -1.
fn integer_power(base: i32, exponent: i32) -> i32 {
  if (exponent < 0) {
    return select(0, select(1, base, (exponent & 1) != 0), abs(base) == 1);
  }
  var total = 1;
  var square = base;
  for (var rest = exponent; rest > 0; rest >>= 1u) {
    total *= select(1, square, (rest & 1) != 0);
    square *= square;
  }
  return total;
}

// The float estimate rules out all but near misses, and those wrap to the wrong sign.
fn checked_power(base: i32, exponent: i32) -> i32 {
  let total = integer_power(base, exponent);
  let grows = (exponent > 0) & ((base > 1) | (base < -1));
  let is_far = f32(exponent) * log2(abs(f32(base))) > 31.5;
  let is_negative = (base < 0) & ((exponent & 1) != 0);
  return fault_if(grows & (is_far | ((total < 0) != is_negative)), total);
}

// An index along an axis of `length`. One outside it faults, and reads element 0 meanwhile.
fn checked_index(index: i32, length: i32, allow_negative: bool) -> i32 {
  let position = index + select(0, length, allow_negative & (index < 0));
  let is_outside = (position < 0) | (position >= length);
  return fault_if(is_outside, select(position, 0, is_outside));
}
