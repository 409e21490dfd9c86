{#
An invocation takes four channels of a strip of one row's tokens. Only a row's first strip reaches
back into the state, so it can also replace it.
#}
const HISTORY = TAPS - 1;

fn first_token(row: i32) -> i32 {
  return clamp(load_rows(row, 3), 0, TOKENS);
}

// Numbered so, the rows' strips cannot overlap, wherever each row begins.
fn first_strip(row: i32) -> i32 {
  return first_token(row) / STRIP + row;
}

// A row's input at a time, which is negative before this run.
fn input_at(source: i32, first: i32, time: i32, channel: i32) -> vec4<f32> {
  if (time >= 0) {
    return load4_x(first + time, channel);
  }
  if (source < 0 || source >= leading_state()) {
    return vec4(0.0);
  }
  return load4_state(source, HISTORY + time, channel);
}

fn kernel(group: i32, lane: i32) {
  let channel = 4 * ((group * THREADS + lane) % VECTORS);
  let strip = (group * THREADS + lane) / VECTORS;
  var row = 0;
  while (row + 1 < ROWS && first_strip(row + 1) <= strip) {
    row++;
  }
  let source = load_rows(row, 0);
  let destination = load_rows(row, 1);
  let first = first_token(row);
  let count = clamp(load_rows(row, 2), 0, TOKENS - first);
  let start = STRIP * max(strip - first_strip(row), 0);

{% for tap in range(TAPS) %}
  let weight{{ tap }} = load4_weight({{ tap }}, channel);
{% endfor %}
  for (var time = start; time < min(start + STRIP, count); time++) {
    var sum = {{ "load4_bias(channel)" if biased else "vec4(0.0)" }};
{% for tap in range(TAPS) %}
    sum += weight{{ tap }} * input_at(source, first, time - {{ TAPS - 1 - tap }}, channel);
{% endfor %}
    store4(first + time, channel, sum);
  }

  if (start == 0 && destination >= 0 && destination < leading_state()) {
    // Oldest first: an input only moves towards the front, so none is replaced before it is read.
    for (var place = 0; place < HISTORY; place++) {
      let kept = input_at(source, first, count - HISTORY + place, channel);
      update4_state(destination, place, channel, kept);
    }
  }
}
