{#
The rows of A in the `order` of their experts. An expert has the run from its entry in `starts` to
the next. Its tiles are numbered from first_tile, which leaves room for all of them without a count.
#}
{% extends tile.core %}
{% block operands %}
var<private> end_row: i32;

fn first_tile(expert: i32) -> i32 {
  return load_starts(expert) / TILE_ROWS + expert;
}

fn expert_of(tile: i32) -> i32 {
  var expert = 0;
{% for bit in range((EXPERTS - 1).bit_length()) | reverse %}
  expert += select(0, {{ 2 ** bit }}, first_tile(min(expert + {{ 2 ** bit }}, EXPERTS)) <= tile);
{% endfor %}
  return expert;
}

fn locate(batch: i32, m: i32) -> vec4<i32> {
  return vec4(load_order(min(m, end_row - 1)));
}

fn fetch_a(batch: i32, row: vec4<i32>, k: i32) -> QuadA {
  return QuadA(fetch4_a(0, row.x, k), true);
}

fn finish(batch: i32, m: i32, n: i32, value: vec4<f32>) {
  if (m < end_row) {
    store4(0, load_order(m), n, value);
  }
}
{% endblock %}

{% block rows_of_group %}
  let tile = i32(u32(group) / {{ (VECTORS + tile.width - 1) // tile.width }}u);
  let batch = expert_of(tile);
  let first_row = load_starts(batch) + (tile - first_tile(batch)) * TILE_ROWS;
  let end = load_starts(batch + 1);
  if (first_row >= end) {
    return;
  }
  end_row = end;
{% endblock %}
