// One pass of a merge sort of indices along axis 1 of x. The LENGTH indices lie in sorted runs of
// RUN. Each finds its place among FAN runs by counting what precedes it, and the first KEPT stay.

// The key and the index, which breaks ties.
fn entry(outer: i32, n: i32, inner: i32) -> vec2<i32> {
  let index = {{ "load_index(outer, n, inner)" if later else "n" }};
  let key = {{ "sort_key" if floats else "i32" }}(load_x(outer, index, inner));
  return vec2(select(key, ~key, DESCENDING), index);
}

fn kernel(group: i32, lane: i32) {
  let id = group * THREADS + lane;
  if (id >= TOTAL) {
    return;
  }
  let outer = id / (LENGTH * INNER);
  let n = id / INNER % LENGTH;
  let inner = id % INNER;
  let own = entry(outer, n, inner);
  let merged = n / (RUN * FAN);
  let end = min((merged + 1) * RUN * FAN, LENGTH);
  var place = 0;
  for (var start = merged * RUN * FAN; start < end && place < KEPT; start += RUN) {
    var low = start;
    var high = min(start + RUN, end);
    while (low < high) {
      let middle = low + (high - low) / 2;
      let other = entry(outer, middle, inner);
      if (other.x < own.x || (other.x == own.x && other.y < own.y)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - start;
  }
  if (place < KEPT) {
    store(outer, merged * KEPT + place, inner, own.y);
  }
}
