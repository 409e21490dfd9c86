{% set type = "vec4<Element>" if vector else "Element" %}
fn element{{ "4" if vector }}({% for _ in sizes %}i{{ loop.index0 }}: i32, {% endfor %}) -> {{ type }} {
{% for size in sizes %}
  let at{{ loop.index0 }} = i{{ loop.index0 }} - {{ starts[loop.index0] }};
  if (u32(at{{ loop.index0 }}) >= {{ size }}u) {
    return {{ type }}({{ literal(fill) }});
  }
{% endfor %}
  return load{{ "4" if vector }}_x({% for _ in sizes %}at{{ loop.index0 }}, {% endfor %});
}
