{# The text that a row's next token follows. #}
var<private> text_start: i32;
var<private> text_length: i32;

fn find_text(row: i32) {
{% if whole %}
  text_length = {{ whole }};
{% else %}
  let place = load4_ends(row, 0);
  text_start = clamp(place.x * place.w, 0, leading_history() - 1);
  text_length = clamp(place.y + 1, 1, leading_history() - text_start);
{% endif %}
}

fn token_at(position: i32) -> i32 {
  return load_history(text_start + position);
}
