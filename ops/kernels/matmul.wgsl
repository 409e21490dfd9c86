{% extends tile.core %}
{% block operands %}
fn locate(batch: i32, m: i32) -> vec4<i32> {
  return vec4(m);
}

fn fetch_a(batch: i32, row: vec4<i32>, k: i32) -> QuadA {
  return QuadA(fetch4_a(batch, row.x, k), true);
}

fn finish(batch: i32, m: i32, n: i32, value: vec4<f32>) {
  store4(batch, m, n, value);
}
{% endblock %}
