{# One round of a tournament along axis 1 of x. In a `later` round the contestants are the
   winners in `index`. They lie STRIDE apart, so that neighbouring invocations read neighbours. #}
fn element(outer: i32, first: i32, inner: i32) -> i32 {
  var winner = 0x7fffffff;
  var best = i32(-2147483648);
  for (var n = first; n < LENGTH; n += STRIDE) {
    let index = {{ "load_index(outer, n, inner)" if later else "n" }};
    let value = {{ "" if largest else "-" if floats else "~" }}load_x(outer, index, inner);
    let key = {{ "sort_key(value)" if floats else "value" }};
    if (key > best || (key == best && index < winner)) {
      winner = index;
      best = key;
    }
  }
  return winner;
}
