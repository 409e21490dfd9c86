{# Stores four results, unless they lie past the edge. #}
fn emit(batch: i32, m: i32, vector: i32, value: vec4<f32>) {
  if ({{ "m < M" if M % tile.height else "true" }} && {{ "vector < VECTORS" if VECTORS % tile.width else "true" }}) {
    finish(batch, m, 4 * vector, value);
  }
}
