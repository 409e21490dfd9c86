{# Walks one CHUNK of a line along axis 1 of x, storing every running value or only the `totals`. #}
fn combine(a: Element, b: Element) -> Element {
  return {{ expression }};
}

fn kernel(group: i32, lane: i32) {
  let id = group * THREADS + lane;
  if (id >= TOTAL) {
    return;
  }
  let outer = id / (CHUNKS * INNER);
  let chunk = id / INNER % CHUNKS;
  let inner = id % INNER;
  let start = chunk * CHUNK;
  var running = load_x(outer, start, inner);
{% if carried %}
  if (chunk > 0) {
    running = combine(load_carries(outer, chunk - 1, inner), running);
  }
{% endif %}
  for (var n = start; n < min(start + CHUNK, LENGTH); n++) {
    if (n > start) {
      running = combine(running, load_x(outer, n, inner));
    }
{% if not totals %}
    store(outer, n, inner, running);
{% endif %}
  }
{% if totals %}
  store(outer, chunk, inner, running);
{% endif %}
}
