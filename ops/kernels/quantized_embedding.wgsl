{% include "weight_rows.wgsl" %}

fn element4(outer: i32, position: i32, k: i32) -> vec4<f32> {
  let row = checked_index(load_index(position), LENGTH, false);
  return unpack_quad(fetch_quad(row, k >> 2u), k >> 2u);
}
