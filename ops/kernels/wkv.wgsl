{# An invocation takes four channels of a row through its tokens. Weights are kept as logarithms. #}

// The mean after a value joins it, whose weight is `exp(odds)` times that of all the others.
fn joined(mean: vec4<f32>, value: vec4<f32>, odds: vec4<f32>) -> vec4<f32> {
  let share = vec4(sigmoid(odds.x), sigmoid(odds.y), sigmoid(odds.z), sigmoid(odds.w));
  return mean + share * (value - mean);
}

fn log_sum(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
  return vec4({% for n in "xyzw" %}log_add_exp(a.{{ n }}, b.{{ n }}){{ ", " if not loop.last }}{% endfor %});
}

fn kernel(group: i32, lane: i32) {
  let row = (group * THREADS + lane) / VECTORS;
  let channel = 4 * ((group * THREADS + lane) % VECTORS);
  if (row >= ROWS) {
    return;
  }
  var mean = vec4(0.0);
  var total = vec4(0.0);
  var begun = vec4(0.0);
  let source = load_rows(row, 0);
  if (source >= 0 && source < leading_state()) {
    mean = load4_state(source, 0, channel);
    total = load4_state(source, 1, channel);
    begun = load4_state(source, 2, channel);
  }

  let start = clamp(load_rows(row, 3), 0, TOKENS);
  let end = start + clamp(load_rows(row, 2), 0, TOKENS - start);
  let decay = load4_decay(channel);
  let bonus = load4_bonus(channel);
  for (var time = start; time < end; time++) {
    let key = load4_key(time, channel);
    let value = load4_value(time, channel);
    let has_past = begun != vec4(0.0);
    store4(time, channel, select(value, joined(mean, value, key + bonus - total), has_past));
    mean = select(value, joined(mean, value, key - total - decay), has_past);
    total = select(key, log_sum(key, total + decay), has_past);
    begun = vec4(1.0);
  }

  let destination = load_rows(row, 1);
  if (destination >= 0 && destination < leading_state()) {
    update4_state(destination, 0, channel, mean);
    update4_state(destination, 1, channel, total);
    update4_state(destination, 2, channel, begun);
  }
}
