{# What the two kernels of ops/winograd.py share. #}
{% macro tiles(down, across, type="vec4<f32>", four="4") %}
// Where a tile's results start. One that would cross an edge is moved back, over its neighbour.
struct Corner {
  image: i32,
  top: i32,
  left: i32,
  overlap: vec2<i32>,
}

fn corner_of(tile: i32) -> Corner {
  let row = u32(tile) / u32(TILES_ACROSS) + u32(FIRST_ROW);
  let own = vec2<i32>(vec2(row % u32(TILES_DOWN), u32(tile) % u32(TILES_ACROSS))) * SIZE;
  let moved = min(own, vec2({{ down.result }}, {{ across.result }}) - SIZE);
  return Corner(i32(row / u32(TILES_DOWN)), moved.x, moved.y, own - moved);
}

fn pixel(corner: Corner, row: i32, column: i32, channel: i32) -> {{ type }} {
  let y = u32(corner.top + row - {{ down.padding }});
  let x = u32(corner.left + column - {{ across.padding }});
  let value = load{{ four }}_x(corner.image, i32(min(y, {{ down.size - 1 }}u)), i32(min(x, {{ across.size - 1 }}u)), channel);
  return select({{ type }}(), value, (y < {{ down.size }}u) & (x < {{ across.size }}u));
}
{% endmacro %}
