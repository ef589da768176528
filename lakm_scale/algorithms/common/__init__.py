"""The stages that algorithms share: assignment passes, seeding, trimming, model selection and label matching."""
