// Infinity and NaN come from run-time bits: WGSL forbids them in constant expressions.

fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

fn infinity() -> f32 {
  return from_bits(0x7f800000u);
}

fn nan() -> f32 {
  return from_bits(0x7fc00000u);
}

// Drivers fold `x != x` to false.
fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
