// Infinity and NaN, made and recognised in ways that no compiler can see through.
//
// Metal compiles with fast maths, which takes every float to be finite: it deletes a choice of
// infinity, and may answer a test for one without looking. So their bits are mixed with
// `unseen_zero`, which the entry point takes from the dispatch. No other file spells those bits.

fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

// `x` itself. Fast maths also regroups sums, but cannot look inside this.
fn settled(x: f32) -> f32 {
  return from_bits(bitcast<u32>(x) ^ unseen_zero);
}

fn settled4(x: vec4<f32>) -> vec4<f32> {
  return bitcast<vec4<f32>>(bitcast<vec4<u32>>(x) ^ vec4(unseen_zero));
}

fn infinity_bits() -> u32 {
  return 0x7f800000u ^ unseen_zero;
}

fn infinity() -> f32 {
  return from_bits(infinity_bits());
}

fn nan() -> f32 {
  return from_bits(0x7fc00000u ^ unseen_zero);
}

fn is_finite(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) < infinity_bits();
}

fn is_infinite(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) == infinity_bits();
}

fn is_minus_infinity(x: f32) -> bool {
  return bitcast<u32>(x) == (infinity_bits() ^ 0x80000000u);
}

// Drivers fold `x != x` to false.
fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > infinity_bits();
}

fn is_nan4(x: vec4<f32>) -> vec4<bool> {
  return (bitcast<vec4<u32>>(x) & vec4(0x7fffffffu)) > vec4(infinity_bits());
}

// How far a magnitude's bits are past those of 65520, the least that float16 rounds to infinity.
// Doubling drops the sign, and a smaller magnitude wraps round to above every other. So the least
// excess of many values is a finite overflow's if there is one, whatever masks are among them.
fn excess_over_half(x: f32) -> u32 {
  return bitcast<u32>(x) * 2u - 0x477ff000u * 2u;
}

fn excess_over_half4(x: vec4<f32>) -> u32 {
  let excess = bitcast<vec4<u32>>(x) * 2u - vec4(0x477ff000u * 2u);
  return min(min(excess.x, excess.y), min(excess.z, excess.w));
}

fn overflowed(excess: u32) -> bool {
  return excess < (infinity_bits() - 0x477ff000u) * 2u;
}

// The power of two to divide by, for these to be below 2^15.
fn shift_to_fit_half(x: vec4<f32>) -> u32 {
  let exponents = (bitcast<vec4<u32>>(x) >> vec4(23u)) & vec4(0xffu);
  return max(max(max(exponents.x, exponents.y), max(exponents.z, exponents.w)), 141u) - 141u;
}
