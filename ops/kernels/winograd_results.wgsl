{#
Transforms products[POSITIONS, TILES, OUTPUTS] back to [pixel, output]. An invocation takes four
outputs in ROWS rows of a tile: all, or one. If the last position says that the tile's pixels are too
uneven, or a result is not finite, it works them out from x and the weight, as a plain convolution.
#}
{% from "winograd.wgsl" import tiles %}
{% set rows, columns = range(ROWS), range(SIZE) %}
{{ tiles(down, across) }}
fn kernel(group: i32, lane: i32) {
  let element = u32(group * THREADS + lane) * 4u;
  let output = i32(element % u32(OUTPUTS));
  let row = i32(element / u32(OUTPUTS) % u32(SIZE / ROWS));
  let tile = i32(element / u32(OUTPUTS) / u32(SIZE / ROWS));
  if (tile >= TILES) {
    return;
  }
{% for factors in product_factors if ROWS == 1 %}
  let factor{{ loop.index0 }} = vec4({{ factors | join(", ") }})[row];
{% endfor %}
{% for j in range(SIZE + 2) %}
{% for i in range(SIZE + 2) %}
  let column{{ j }}_{{ i }} = load4_products({{ i * (SIZE + 2) + j }}, tile, output);
{% endfor %}
{% if ROWS == 1 %}
  let row0_{{ j }} = {% for i in range(SIZE + 2) %}{{ " + " if i }}factor{{ i }} * column{{ j }}_{{ i }}{% endfor %};
{% else %}
{% for sum in of_products %}
  let row{{ loop.index0 }}_{{ j }} = {{ sum.replace("#", "column%d_" % j) }};
{% endfor %}
{% endif %}
{% endfor %}
  let uneven = load4_products(POSITIONS - 1, tile, output);
  var total = uneven;
{% for i in rows %}{% for j in columns %}
  var sum{{ i }}_{{ j }} = {{ of_products[j].replace("#", "row%d_" % i) }};
  total += sum{{ i }}_{{ j }};
{% endfor %}{% endfor %}

  let corner = corner_of(tile);
  if (any(uneven > vec4(0.0)) || !is_finite(total.x + total.y + total.z + total.w)) {
{% for i in rows %}{% for j in columns %}
    sum{{ i }}_{{ j }} = vec4(0.0);
{% endfor %}{% endfor %}
    for (var k = 0u; k < u32(9 * CHANNELS); k += 4u) {
      let y = i32(k / u32(3 * CHANNELS));
      let x = i32(k / u32(CHANNELS) % 3u);
      let channel = i32(k % u32(CHANNELS));
      let taps = mat4x4({% for n in range(4) %}load4_weight(y, x, channel + {{ n }}, output){{ ", " if not loop.last }}{% endfor %});
{% for i in rows %}{% for j in columns %}
      sum{{ i }}_{{ j }} += taps * pixel(corner, y + row + {{ i }}, x + {{ j }}, channel);
{% endfor %}{% endfor %}
    }
  }

  let first = (corner.image * {{ down.result }} + corner.top + row) * {{ across.result }} + corner.left - FIRST_PIXEL;
{% for i in rows %}{% for j in columns %}
  {{ "if (all(vec2(row + %d, %d) >= corner.overlap)) " % (i, j) if ragged }}{ store4(first + {{ i * across.result + j }}, output, sum{{ i }}_{{ j }}); }
{% endfor %}{% endfor %}
}
