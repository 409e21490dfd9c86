{% include "cache.wgsl" %}

// The positions that a token sees: from `x` up to `y`.
fn seen_from(place: vec4<i32>) -> vec2<i32> {
  let end = clamp(place.z, 0, max(place.w, 0));
  return vec2({{ "clamp(place.y - WINDOW + 1, 0, end)" if WINDOW else "0" }}, end);
}

// One split's share of them, in whole chunks. A short text leaves the later splits none.
fn share_of(seen: vec2<i32>, split: i32) -> vec2<i32> {
  let span = (seen.y - seen.x + SPLITS * CHUNK - 1) / (SPLITS * CHUNK) * CHUNK;
  return min(seen.x + vec2(split, split + 1) * span, vec2(seen.y));
}

fn scaled(product: f32) -> f32 {
{% if cap %}
  return {{ literal(cap) }} * hyperbolic_tangent(product * {{ literal(scale / cap) }});
{% else %}
  return product * {{ literal(scale) }};
{% endif %}
}

{% include "attention_average.wgsl" %}
