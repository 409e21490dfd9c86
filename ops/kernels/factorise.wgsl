// Each invocation has ROOM floats here. A private array of that size takes minutes to compile.
var<workgroup> memory: array<f32, ROOM * THREADS>;
var<private> home: i32;

{% if step == "solve" %}
// Substitution, for one right-hand side.
fn kernel(group: i32, lane: i32) {
  let task = group * THREADS + lane;
  if (task >= TASKS) {
    return;
  }
  home = lane * ROOM;
  let batch = task / SYSTEMS;
  for (var done = 0; done < LENGTH; done++) {
    let row = select(done, LENGTH - 1 - done, UPPER);
    var rest = load_b(batch, task % SYSTEMS, row);
    for (var known = 0; known < done; known++) {
      rest -= load_a(batch, row, select(known, LENGTH - 1 - known, UPPER)) * memory[home + known];
    }
    memory[home + done] = select(divide(rest, load_a(batch, row, row)), rest, UNIT);
    store(batch, task % SYSTEMS, row, memory[home + done]);
  }
}
{% else %}
// Its memory holds the matrix, then the pivots, then the number of the first step that failed.
fn cell(row: i32, column: i32) -> i32 {
  return home + row * COLUMNS + column;
}

fn note_failure(step: i32) {
  let earlier = memory[home + LENGTH - 1];
  memory[home + LENGTH - 1] = select(earlier, f32(step + 1), earlier == 0.0);
}

{% if step == "lu" %}
fn factorise() {
  for (var step = 0; step < PIVOTS; step++) {
    var best = step;
    for (var row = step + 1; row < ROWS; row++) {
      let size = abs(memory[cell(row, step)]);
      best = select(best, row, size > abs(memory[cell(best, step)]));
    }
    memory[home + ROWS * COLUMNS + step] = f32(best + 1);
    for (var column = 0; column < COLUMNS; column++) {
      let moved = memory[cell(step, column)];
      memory[cell(step, column)] = memory[cell(best, column)];
      memory[cell(best, column)] = moved;
    }
    let pivot = memory[cell(step, step)];
    if (!is_nonzero(pivot)) {
      note_failure(step);
      continue;
    }
    for (var row = step + 1; row < ROWS; row++) {
      let factor = divide(memory[cell(row, step)], pivot);
      memory[cell(row, step)] = factor;
      for (var column = step + 1; column < COLUMNS; column++) {
        memory[cell(row, column)] -= factor * memory[cell(step, column)];
      }
    }
  }
}
{% else %}
// If a step fails, all of the factor is NaN, so that none of it passes for an answer.
fn factorise() {
  for (var step = 0; step < COLUMNS; step++) {
    var root = 0.0;
    for (var row = step; row < ROWS; row++) {
      var rest = memory[cell(row, step)];
      for (var column = 0; column < step; column++) {
        rest -= memory[cell(row, column)] * memory[cell(step, column)];
      }
      if (row == step) {
        root = select(nan(), square_root(rest), rest > 0.0);
      }
      memory[cell(step, row)] = 0.0;
      memory[cell(row, step)] = select(divide(rest, root), root, row == step);
    }
    if (is_nan(root)) {
      note_failure(step);
    }
  }
  for (var at = 0; at < ROWS * COLUMNS && memory[home + LENGTH - 1] > 0.0; at++) {
    memory[home + at] = nan();
  }
}
{% endif %}

fn kernel(group: i32, lane: i32) {
  let batch = group * THREADS + lane;
  if (batch >= TASKS) {
    return;
  }
  home = lane * ROOM;
  for (var at = 0; at < ROWS * COLUMNS; at++) {
    memory[home + at] = load_a(batch, at / COLUMNS, at % COLUMNS);
  }
  memory[home + LENGTH - 1] = 0.0;
  factorise();
  for (var at = 0; at < LENGTH; at++) {
    store(batch, at, memory[home + at]);
  }
}
{% endif %}
