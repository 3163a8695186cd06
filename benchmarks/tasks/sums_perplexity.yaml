task: sums_perplexity
custom_dataset: !function sums.questions
test_split: test
output_type: loglikelihood
doc_to_text: "12 + 5 = 17\n{{a}} + {{b}} ="
doc_to_target: " {{total}}"
metric_list:
  - metric: perplexity
  - metric: acc
