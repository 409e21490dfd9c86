// Copies x[outer, ROWS, BETWEEN, COLUMNS] when x runs along ROWS in memory. A 32 x 32 tile passes
// through workgroup memory, so that both the reads and the writes are contiguous.

var<workgroup> tile: array<Element, 32 * 33>;

fn kernel(group: i32, lane: i32) {
  let across = (COLUMNS + 31) / 32;
  let down = (ROWS + 31) / 32;
  let left = group % across * 32;
  let top = group / across % down * 32;
  let between = group / (across * down) % BETWEEN;
  let outer = group / (across * down * BETWEEN);
  let near = lane & 31;
  for (var step = 0; step < 4; step++) {
    let far = step * 8 + (lane >> 5u);
    tile[near * 33 + far] =
      load_x(outer, min(top + near, ROWS - 1), between, min(left + far, COLUMNS - 1));
  }
  workgroupBarrier();
  for (var step = 0; step < 4; step++) {
    let far = step * 8 + (lane >> 5u);
    if (top + far < ROWS && left + near < COLUMNS) {
      store(outer, top + far, between, left + near, tile[far * 33 + near]);
    }
  }
}
