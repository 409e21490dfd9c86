// Where an element of x would go in its sorted line: before its equals, or after them if RIGHT.
fn element(line: i32, n: i32) -> i32 {
  let wanted = load_x(line, n);
  var low = 0;
  var high = LENGTH;
  while (low < high) {
    let middle = low + (high - low) / 2;
    let other = load_lines(line, middle, 0);
    let is_past = select(other >= wanted, other > wanted, RIGHT);
    if (is_past{{ " && neither_nan(other, wanted)" if floats }}) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}
