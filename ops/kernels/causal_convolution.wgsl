{#
An invocation takes four channels of a strip of tokens. Only a row's first strip reaches back into
the state, so it can also replace it.
#}
const HISTORY = TAPS - 1;

// The input at a time, which is negative before this run.
fn input_at(row: i32, time: i32, channel: i32) -> vec4<f32> {
  if (time >= 0) {
    return load4_x(row, time, channel);
  }
  let source = load_rows(row, 0);
  if (source < 0 || source >= SLOTS) {
    return vec4(0.0);
  }
  return load4_state(source, HISTORY + time, channel);
}

fn kernel(group: i32, lane: i32) {
  let task = group * THREADS + lane;
  let channel = 4 * (task % VECTORS);
  let first = STRIP * (task / VECTORS % STRIPS);
  let row = task / VECTORS / STRIPS;
  if (row >= BATCH) {
    return;
  }
{% for tap in range(TAPS) %}
  let weight{{ tap }} = load4_weight({{ tap }}, channel);
{% endfor %}
  for (var time = first; time < min(first + STRIP, TOKENS); time++) {
    var sum = {{ "load4_bias(channel)" if biased else "vec4(0.0)" }};
{% for tap in range(TAPS) %}
    sum += weight{{ tap }} * input_at(row, time - {{ TAPS - 1 - tap }}, channel);
{% endfor %}
    store4(row, time, channel, sum);
  }

  let destination = load_rows(row, 1);
  if (first == 0 && destination >= 0 && destination < SLOTS) {
    // Oldest first: an input only moves towards the front, so none is replaced before it is read.
    let count = clamp(load_rows(row, 2), 0, TOKENS);
    for (var place = 0; place < HISTORY; place++) {
      update4_state(destination, place, channel, input_at(row, count - HISTORY + place, channel));
    }
  }
}
