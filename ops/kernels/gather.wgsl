{# x is (outer, LENGTH, inner). With `rows` the index is one vector for all its lines. #}
{% set four = "4" if vector else "" %}
fn element{{ four }}(outer: i32, n: i32, inner: i32) -> {{ "vec4<Element>" if vector else "Element" }} {
  let index = load_index({{ "n" if rows else "outer, n, inner" }});
  return load{{ four }}_x(outer, {{ "checked_index(index, LENGTH, NEGATIVE)" if checked else "index" }}, inner);
}
