{#
Transforms products[POSITIONS, TILES, OUTPUTS] back to [pixel, output]. An invocation takes four
outputs of a tile. If the last position says that its pixels are too uneven, or a result is not
finite, it works the tile out from x and the weight instead, as an ordinary convolution would.
#}
{% from "winograd.wgsl" import mixed, tiles %}
{{ tiles(down, across) }}
fn kernel(group: i32, lane: i32) {
  let element = u32(group * THREADS + lane) * 4u;
  let tile = i32(element / u32(OUTPUTS));
  let output = i32(element % u32(OUTPUTS));
  if (tile >= TILES) {
    return;
  }
{% for j in range(SIZE + 2) %}
{% for i in range(SIZE + 2) %}
  let product{{ i }}_{{ j }} = load4_products({{ i * (SIZE + 2) + j }}, tile, output);
{% endfor %}
{% for row in of_products %}
  let down{{ loop.index0 }}_{{ j }} = {{ mixed(row, "product%d_" ~ j) }};
{% endfor %}
{% endfor %}
  let uneven = load4_products(POSITIONS - 1, tile, output);
  var total = uneven;
{% for i in range(SIZE) %}{% for j in range(SIZE) %}
  var sum{{ i }}_{{ j }} = {{ mixed(of_products[j], "down" ~ i ~ "_%d") }};
  total += sum{{ i }}_{{ j }};
{% endfor %}{% endfor %}

  let corner = corner_of(tile);
  if (any(uneven > vec4(0.0)) || !is_finite(total.x + total.y + total.z + total.w)) {
{% for i in range(SIZE) %}{% for j in range(SIZE) %}
    sum{{ i }}_{{ j }} = vec4(0.0);
{% endfor %}{% endfor %}
    for (var k = 0u; k < u32(9 * CHANNELS); k += 4u) {
      let y = i32(k / u32(3 * CHANNELS));
      let x = i32(k / u32(CHANNELS) % 3u);
      let channel = i32(k % u32(CHANNELS));
      let taps = mat4x4({% for n in range(4) %}load4_weight(y, x, channel + {{ n }}, output){{ ", " if not loop.last }}{% endfor %});
{% for i in range(SIZE) %}{% for j in range(SIZE) %}
      sum{{ i }}_{{ j }} += taps * pixel(corner, y + {{ i }}, x + {{ j }}, channel);
{% endfor %}{% endfor %}
    }
  }

  let first = (corner.image * {{ down.result }} + corner.top) * {{ across.result }} + corner.left - FIRST_PIXEL;
{% for i in range(SIZE) %}{% for j in range(SIZE) %}
  {{ "if (all(vec2(%d, %d) >= corner.overlap)) " % (i, j) if i < -down.result % SIZE or j < -across.result % SIZE }}{ store4(first + {{ i * across.result + j }}, output, sum{{ i }}_{{ j }}); }
{% endfor %}{% endfor %}
}
