{% include "cache.wgsl" %}

// The positions that a token sees: from `x` up to `y`.
fn seen_from(place: vec4<i32>) -> vec2<i32> {
  let end = clamp(place.z, 0, max(place.w, 0));
{% set start = "place.y / WINDOW * WINDOW" if chunked else "place.y - WINDOW + 1" %}
  return vec2({{ "clamp(%s, 0, end)" % start if WINDOW else "0" }}, end);
}
{% if DISTANCES %}

fn bias_at(token: i32, head: i32, distance: i32) -> f32 {
  let listed = clamp(distance, 1, DISTANCES - 1);
  let near = load_by_distance(token, head, listed - 1);
  let far = load_by_distance(token, head, listed);
  return select(near, far + f32(distance - listed) * (far - near), distance > 0);
}
{% endif %}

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
