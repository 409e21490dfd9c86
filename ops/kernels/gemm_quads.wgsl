{# Four elements of a row of A, as they are stored. #}
struct QuadA {
  held: Held_a,
  inside: bool,
}

fn floats_of(quad: QuadA) -> vec4<f32> {
  return select(vec4(0.0), widen_a(quad.held), quad.inside);
}
