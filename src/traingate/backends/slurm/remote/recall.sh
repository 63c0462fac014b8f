# Print the secrets that $launch was given.
[[ ! -e $run/job-$launch/secrets ]] || cat -- "$run/job-$launch/secrets"
