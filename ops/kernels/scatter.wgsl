{# Each element of x applies the writes along axis 1 whose key is its own position. If `sorted`,
   `order` lists the COUNT writes by key, and `totals` may hold each BLOCK of them combined. #}
fn combine(a: Element, b: Element) -> Element {
  return {{ expression }};
}

fn key_at(outer: i32, n: i32, inner: i32) -> i32 {
  return load_keys(outer, {{ "load_order(outer, n, inner)" if sorted else "n" }}, inner);
}

fn value_at(outer: i32, n: i32, inner: i32) -> Element {
  return load_source(outer, {{ "load_order(outer, n, inner)" if sorted else "n" }}, inner);
}

{% if summarise %}
// Only a block with one key throughout is ever used.
fn element(outer: i32, block: i32, inner: i32) -> Element {
  let start = block * BLOCK;
  var total = value_at(outer, start, inner);
  if (key_at(outer, start, inner) == key_at(outer, start + BLOCK - 1, inner)) {
    for (var n = start + 1; n < start + BLOCK; n++) {
      total = combine(total, value_at(outer, n, inner));
    }
  }
  return total;
}
{% else %}
fn writes_below(outer: i32, key: i32, inner: i32) -> i32 {
  var low = 0;
  var high = COUNT;
  while (low < high) {
    let middle = low + (high - low) / 2;
    if (key_at(outer, middle, inner) < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

fn element(outer: i32, position: i32, inner: i32) -> Element {
  var total = load_x(outer, position, inner);
  var is_started = INCLUDE_SELF;
{% if sorted %}
  let end = writes_below(outer, position + 1, inner);
  let start = {{ "max(end - 1, 0)" if replace else "writes_below(outer, position, inner)" }};
{% else %}
  let start = 0;
  let end = COUNT;
{% endif %}
  for (var n = start; n < end; n++) {
    if (key_at(outer, n, inner) == position) {
      var value = value_at(outer, n, inner);
{% if BLOCK %}
      if (n % BLOCK == 0 && n + BLOCK <= end) {
        value = load_totals(outer, n / BLOCK, inner);
        n += BLOCK - 1;
      }
{% endif %}
      if (is_started) {
        value = combine(total, value);
      }
      total = value;
      is_started = true;
    }
  }
  return total;
}
{% endif %}
