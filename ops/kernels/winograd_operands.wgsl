{#
Transforms tiles of x[image, y, x, channel] to [POSITIONS, TILES, CHANNELS], and after them stores
weight[3, 3, channel, output] as [POSITIONS, CHANNELS, OUTPUTS]. An invocation takes one channel,
since fetching the unrolled code for four would take longer than running it.

The last position is no part of the transform. A tile's is positive in a channel whose peak is over
SPREAD / √CHANNELS times its faintest window's, and a filter's is its sum of squares. So their product
is positive where the channels that matter to an output are too uneven.
#}
{% from "winograd.wgsl" import tiles %}
{# Along each of the `side` rows of `name`, and then down the columns. #}
{% macro store_transformed(transform, name, side) %}
{% for i in range(side) %}{% for sum in transform %}
  let column{{ loop.index0 }}_{{ i }} = {{ sum.replace("#", "%s%d_" % (name, i)) }};
{% endfor %}{% endfor %}
{% for j in range(SIZE + 2) %}{% for sum in transform %}
  store(first + {{ loop.index0 * (SIZE + 2) + j }} * pitch, {{ sum.replace("#", "column%d_" % j) }});
{% endfor %}{% endfor %}
{% endmacro %}
{{ tiles(down, across, "f32", "") }}
fn transform_tile(first: i32) {
  let pitch = TILES * CHANNELS;
  let corner = corner_of(i32(u32(first) / u32(CHANNELS)));
  // A channel of padding may repeat the last: its filters are zero.
  let channel = min(i32(u32(first) % u32(CHANNELS)), LAST_CHANNEL);
{% for i in range(SIZE + 2) %}{% for j in range(SIZE + 2) %}
  let pixel{{ i }}_{{ j }} = pixel(corner, {{ i }}, {{ j }}, channel);
{% endfor %}{% endfor %}

  var peak = 0.0;
  var faintest = 0x1p127f;
{% for j in range(SIZE) %}
{% for i in range(SIZE + 2) %}
  let run{{ i }}_{{ j }} = max(max(abs(pixel{{ i }}_{{ j }}), abs(pixel{{ i }}_{{ j + 1 }})), abs(pixel{{ i }}_{{ j + 2 }}));
{% endfor %}
{% for i in range(SIZE) %}
  let window{{ i }}_{{ j }} = max(max(run{{ i }}_{{ j }}, run{{ i + 1 }}_{{ j }}), run{{ i + 2 }}_{{ j }});
  peak = max(peak, window{{ i }}_{{ j }});
  faintest = min(faintest, window{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
  store(first + (POSITIONS - 1) * pitch, peak * peak - SPREAD * SPREAD / f32(CHANNELS) * faintest * faintest);

{{ store_transformed(of_pixels, "pixel", SIZE + 2) -}}
}

fn transform_filter(element: i32) {
  let pitch = CHANNELS * OUTPUTS;
  let first = POSITIONS * TILES * CHANNELS + element;
  let channel = i32(u32(element) / u32(OUTPUTS));
  let output = i32(u32(element) % u32(OUTPUTS));
  var squares = 0.0;
{% for i in range(3) %}{% for j in range(3) %}
  let tap{{ i }}_{{ j }} = load_weight({{ i }}, {{ j }}, channel, output);
  squares += tap{{ i }}_{{ j }} * tap{{ i }}_{{ j }};
{% endfor %}{% endfor %}
  store(first + (POSITIONS - 1) * pitch, squares);

{{ store_transformed(of_taps, "tap", 3) -}}
}

fn kernel(group: i32, lane: i32) {
  let element = group * THREADS + lane;
  if (element < TILES * CHANNELS) {
    transform_tile(element);
  } else if (element < (TILES + OUTPUTS) * CHANNELS) {
    transform_filter(element - TILES * CHANNELS);
  }
}
