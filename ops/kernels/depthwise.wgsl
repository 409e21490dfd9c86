{#
Depthwise 2-D convolution, channels last. An invocation makes four channels of STRIP neighbouring
pixels, which share their weights and most of their inputs. With SLICES, that many invocations each
take one row of taps, so that a small image waits for memory once and not once for each row.
#}
{% set offsets = [] %}
{% for pixel in range(STRIP) %}{% for tap in range(across.kernel) %}
{% set offset = pixel * across.stride + tap * across.dilation %}
{% if offset not in offsets %}{% set _ = offsets.append(offset) %}{% endif %}
{% endfor %}{% endfor %}
{% set strips = (across.result + STRIP - 1) // STRIP %}
{% if SLICES > 1 %}
var<workgroup> shares: array<vec4<f32>, THREADS>;

{% endif %}
fn pixel(image: i32, y: i32, x: i32, channel: i32) -> vec4<f32> {
  let inside = (u32(y) < {{ down.size }}u) & (u32(x) < {{ across.size }}u);
  let value = load4_x(image, clamp(y, 0, {{ down.size - 1 }}), clamp(x, 0, {{ across.size - 1 }}), channel);
  return select(vec4(0.0), value, inside);
}

fn kernel(group: i32, lane: i32) {
  const TEAMS = THREADS / SLICES;
  let id = u32(group * TEAMS + lane % TEAMS);
  let channel = 4 * i32(id % {{ VECTORS }}u);
  let x = i32(id / {{ VECTORS }}u % {{ strips }}u) * STRIP;
  let y = i32(id / {{ VECTORS * strips }}u % {{ down.result }}u);
  let is_inside = i32(id / {{ VECTORS * strips * down.result }}u) < IMAGES;
  let image = min(i32(id / {{ VECTORS * strips * down.result }}u), IMAGES - 1);
  let left = x * {{ across.stride }} - {{ across.padding }};
{% for pixel in range(STRIP) %}
  var sum{{ pixel }} = vec4(0.0);
{% endfor %}
{% if SLICES > 1 %}
  {
    let row = lane / TEAMS;
{% else %}
  for (var row = 0; row < {{ down.kernel }}; row++) {
{% endif %}
    let source = y * {{ down.stride }} - {{ down.padding }} + row * {{ down.dilation }};
{% for offset in offsets %}
    let input{{ offset }} = pixel(image, source, left + {{ offset }}, channel);
{% endfor %}
{% for tap in range(across.kernel) %}
    let weight{{ tap }} = load4_weight(row, {{ tap }}, channel);
{% for pixel in range(STRIP) %}
    sum{{ pixel }} = fma(input{{ pixel * across.stride + tap * across.dilation }}, weight{{ tap }}, sum{{ pixel }});
{% endfor %}
{% endfor %}
  }
{% if SLICES > 1 %}
  shares[lane] = sum0;
  workgroupBarrier();
  if (lane >= TEAMS) {
    return;
  }
{% for row in range(1, SLICES) %}
  sum0 += shares[{{ row }} * TEAMS + lane];
{% endfor %}
{% endif %}
{% for pixel in range(STRIP) %}
  if (is_inside && x + {{ pixel }} < {{ across.result }}) {
    store4(image, y, x + {{ pixel }}, channel, sum{{ pixel }});
  }
{% endfor %}
}
