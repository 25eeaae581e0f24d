-- ARGV[3..]: idempotency key, history size, cache size; then for each event: channel, name, sender,
-- payload, history count, history age, cache time. Returns 0 if the key has been seen.
local key = ARGV[3] ~= '' and app .. 'key:' .. ARGV[3]
if key and not call('SET', key, '', 'NX', 'EX', 300) then return 0 end
for at = 6, #ARGV, 7 do
  local channel, name, sender, payload, count, age, ttl = unpack(ARGV, at, at + 6)
  if ttl ~= '0' then cache(channel, payload, tonumber(ttl), tonumber(ARGV[5])) end
  if count ~= '0' then
    append(channel, sender, payload, tonumber(count), tonumber(age), tonumber(ARGV[4]))
  else
    -- If it once had history, an event without a number must not look like no event at all.
    call('DEL', app .. 'head:' .. channel)
    tell(channel, {'event/1', name, sender, payload})
  end
end
return 1
