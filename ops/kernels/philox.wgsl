// One random number for each element: see ops/seeded.py.
{% macro word(at) %}{{ "bitcast<u32>(load_seed(%d))" % at if at < words else "0u" }}{% endmacro %}

fn element(place: i32) -> f32 {
  var key = vec2({{ word(0) }}, {{ word(1) }});
  var bits = vec4(u32(place), {{ word(2) }}, {{ word(3) }}, {{ word(4) }});
  for (var turn = 0; turn < 10; turn++) {
    bits = vec4(
      high_product(0xcd9e8d57u, bits.z) ^ bits.y ^ key.x,
      0xcd9e8d57u * bits.z,
      high_product(0xd2511f53u, bits.x) ^ bits.w ^ key.y,
      0xd2511f53u * bits.x,
    );
    key += vec2(0x9e3779b9u, 0xbb67ae85u);
  }
  // A float holds 24 bits exactly.
  let shares = vec2<f32>(bits.xy >> vec2(8u)) * 0x1p-24f;
{% if gaussian %}
  let radius = sqrt(max(-2.0 * logarithm(shares.x + 0x1p-24f), 0.0));
  return radius * cosine(6.283185307179586 * shares.y);
{% else %}
  return shares.x;
{% endif %}
}
