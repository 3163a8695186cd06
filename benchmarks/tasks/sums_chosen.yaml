task: sums_chosen
custom_dataset: !function sums.questions
test_split: test
output_type: multiple_choice
doc_to_text: "12 + 5 = 17\n{{a}} + {{b}} ="
doc_to_choice: choices
doc_to_target: gold
metric_list:
  - metric: acc
