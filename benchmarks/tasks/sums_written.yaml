task: sums_written
custom_dataset: !function sums.questions
test_split: test
output_type: generate_until
doc_to_text: "12 + 5 = 17\n{{a}} + {{b}} ="
doc_to_target: " {{total}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 6, do_sample: false, temperature: 0}
metric_list:
  - metric: exact_match
