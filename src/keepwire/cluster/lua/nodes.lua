-- Which nodes live. KEYS[1] is the prefix of these keys; ARGV is an operation, the caller, and arguments.
-- `leases` has when each node's lease ends, and `dead` those being buried. `apps:NAME` lists where a node
-- may hold something. `seats` counts connections by app and by account, as the sum of each `seats:NAME`.
local nodes, operation, node = KEYS[1], ARGV[1], ARGV[2]
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local BURIAL = 3000 -- After this long, another node may finish it.

local function seat(holder, owner, count)
  local change = count - (call('HGET', nodes .. 'seats:' .. holder, owner) or 0)
  for _, key in ipairs({nodes .. 'seats:' .. holder, nodes .. 'seats'}) do
    if call('HINCRBY', key, owner, change) == 0 then call('HDEL', key, owner) end
  end
  return tonumber(call('HGET', nodes .. 'seats', owner) or 0) - count
end

local function condemn(other)
  call('ZREM', nodes .. 'leases', other)
  call('ZADD', nodes .. 'dead', now + BURIAL, other)
  local seats = call('HKEYS', nodes .. 'seats:' .. other)
  for _, owner in ipairs(seats) do seat(other, owner, 0) end
  return other
end

if operation == 'enter' then
  -- Returns what identifies this Redis's data, and the caller's earlier selves, whom it must bury.
  local earlier, post = {}, string.match(node, '^.*/')
  for _, other in ipairs(call('ZRANGE', nodes .. 'leases', 0, -1)) do
    if string.sub(other, 1, #post) == post then table.insert(earlier, condemn(other)) end
  end
  call('ZADD', nodes .. 'leases', now + ARGV[3], node)
  call('SET', nodes .. 'born', clock[1] .. clock[2], 'NX')
  return {call('GET', nodes .. 'born'), earlier}
elseif operation == 'buried' then
  return call('EXISTS', nodes .. 'apps:' .. ARGV[3]) == 0 and call('ZREM', nodes .. 'dead', ARGV[3])
end

local alive = call('ZSCORE', nodes .. 'leases', node)
if operation == 'attach' then
  -- The caller has already sent what makes its page in that app. So if it is dead, it needs another burial.
  call('SADD', nodes .. 'apps:' .. node, ARGV[3])
  if alive then return 1 end
  condemn(node)
end
if not alive then return redis.error_reply('STALE this node was given up for dead') end

if operation == 'renew' then
  -- Returns those that the caller must bury, if it offers to: the newly dead, and the half buried.
  call('ZADD', nodes .. 'leases', now + ARGV[3], node)
  local dead = {{}, {}}
  for at, key in ipairs(ARGV[4] == '1' and {'leases', 'dead'} or {}) do
    for _, other in ipairs(call('ZRANGEBYSCORE', nodes .. key, '-inf', now)) do table.insert(dead[at], condemn(other)) end
  end
  return dead
elseif operation == 'seats' then
  -- Pairs of an owner and the caller's count. Returns what the other nodes have of each.
  local others = {}
  for at = 3, #ARGV, 2 do table.insert(others, seat(node, ARGV[at], tonumber(ARGV[at + 1]))) end
  return others
elseif operation == 'leave' then
  return condemn(node)
end
